# ruff: noqa: E402
import pytest

lammps = pytest.importorskip("lammps").lammps

import re
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc111
from engines import reference
from engines.reference import CONDITIONED, FP32, assert_matches_ase, each_crystal, potential
from lammps import LMP_STYLE_ATOM, LMP_STYLE_GLOBAL, LMP_TYPE_ARRAY, LMP_TYPE_SCALAR, LMP_TYPE_VECTOR

import tripet
from tripet.adapters.lammps import pet_forces
from tripet.errors import InputError, StructureError

# LAMMPS's own pressure constants differ from ASE's in the seventh digit.
TOLERANCE = 1e-7
UNITS = {"metal": (1.0, units.bar, 0.001), "real": (units.kcal / units.mol, 101325 * units.Pascal, 1.0)}
"""Energy and pressure in ASE's units, and 1 fs."""


def start_lammps(*commands):
    lmp = lammps(cmdargs=["-screen", "none", "-log", "none"])
    lmp.commands_list(list(commands))
    return lmp


def loaded(atoms, style="metal", first=""):
    """LAMMPS with these atoms, and its types' elements: in reverse alphabetical order, unlike any default."""
    elements = sorted(set(atoms.symbols), reverse=True)
    ase.io.write("atoms.data", atoms, format="lammps-data", specorder=elements, masses=True, units=style)
    lmp = start_lammps(
        first,
        f"units {style}",
        "boundary " + " ".join("p" if periodic else "f" for periodic in atoms.pbc),
        "atom_modify sort 2 1.0",
        "read_data atoms.data",
        "pair_style zero 2.0",
        "pair_coeff * *",
        f"timestep {UNITS[style][2]}",
        "compute virial all pressure NULL virial",
        "thermo_style custom step pe etotal c_virial[*]",
    )
    return lmp, elements


def by_id(lmp, values):
    return values[np.argsort(lmp.numpy.extract_atom("id")[: lmp.get_natoms()])]


def final_state(lmp, elements):
    energy = UNITS[lmp.extract_global("units")][0]
    types, positions, forces = (by_id(lmp, lmp.numpy.extract_atom(name)) for name in ("type", "x", "f"))
    lx, ly, lz, xy, xz, yz = map(lmp.get_thermo, ("lx", "ly", "lz", "xy", "xz", "yz"))
    cell = [[lx, 0, 0], [xy, ly, 0], [xz, yz, lz]]
    atoms = Atoms([elements[type_ - 1] for type_ in types], positions, cell=cell, pbc=lmp.extract_box()[5])
    return atoms, lmp.get_thermo("pe") * energy, forces * energy


def stress(lmp):
    xx, yy, zz, xy, xz, yz = lmp.numpy.extract_compute("virial", LMP_STYLE_GLOBAL, LMP_TYPE_VECTOR)
    return -UNITS[lmp.extract_global("units")][1] * np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])


@pytest.mark.parametrize("style", UNITS)
@each_crystal
def test_npt(crystal, style):
    start, femtosecond = crystal(), UNITS[style][2]
    lmp, elements = loaded(start, style)
    barostat = f"{'iso' if start.cell.orthorhombic else 'tri'} 0 0 {1000 * femtosecond}"
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list(["velocity all create 300 1", f"fix md all npt temp 300 300 {100 * femtosecond} {barostat}"])
        lmp.command("run 10")
        end, *results = final_state(lmp, elements)
        reference.assert_compressed_run(start, end, *results, stress(lmp), TOLERANCE)
    assert end.cell.volume > start.cell.volume
    assert lmp.numpy.extract_atom("id")[:8].tolist() != list(range(1, 9)), "the atoms must have been re-sorted"


def test_nve_conserves_energy():
    lmp, elements = loaded(reference.triclinic())
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list(["velocity all create 600 1", "fix md all nve", "run 0"])
        potential_energy, total = lmp.get_thermo("pe"), lmp.get_thermo("etotal")
        lmp.command("run 20")
        assert abs(lmp.get_thermo("etotal") - total) < 0.01 * abs(lmp.get_thermo("pe") - potential_energy)


def test_minimising_a_slab_with_a_frozen_layer():
    start = fcc111("Pt", (2, 2, 3), vacuum=1.0, orthogonal=True)
    lmp, elements = loaded(start)
    with pet_forces(lmp, elements, "demo", precision="fp64"):
        lmp.commands_list(["group base id 1:4", "fix frozen base setforce 0 0 0", "minimize 0 1e-3 100 200"])
        end, energy, _ = final_state(lmp, elements)
    assert energy == pytest.approx(reference.calculator().get_potential_energy(end), abs=TOLERANCE)
    assert np.abs(reference.calculator().get_forces(end)[4:]).max() < 1e-3
    np.testing.assert_allclose(end.positions[:4, 2], start.positions[:4, 2])


@pytest.mark.parametrize("commands", [["run 0"], ["minimize 0 0 2 10"], ["run 1", "minimize 0 0 2 10"]])
def test_per_atom_energies_and_virials(commands):
    lmp, elements = loaded(reference.triclinic())
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list([*commands[:-1], "compute e all pe/atom", "compute s all stress/atom NULL virial"])
        lmp.commands_list(["dump both all custom 1 atoms.dump id c_e c_s[1]", commands[-1]])
        energies = by_id(lmp, lmp.numpy.extract_compute("e", LMP_STYLE_ATOM, LMP_TYPE_VECTOR))
        virials = by_id(lmp, lmp.numpy.extract_compute("s", LMP_STYLE_ATOM, LMP_TYPE_ARRAY))
        end = final_state(lmp, elements)[0]
    (expected,) = potential().evaluate([end])
    np.testing.assert_allclose(energies, expected.energies, rtol=0, atol=TOLERANCE)
    stresses = virials[:, [0, 1, 2, 5, 4, 3]] * units.bar / end.cell.volume
    np.testing.assert_allclose(stresses, expected.stresses, rtol=0, atol=TOLERANCE)


def test_fixes_that_read_no_force_may_come_first():
    earlier = ["package omp 1", "compute msd all msd", "fix tags all property/atom i_tag", "velocity all create 300 1"]
    earlier += ["fix md all npt temp 300 300 0.1 tri 0 0 0.1", "fix still all momentum 1 linear 1 1 1"]
    ends = []
    for count in (1, len(earlier)):
        lmp, elements = loaded(reference.triclinic(), first=earlier[0])
        lmp.commands_list(earlier[1:count])
        with pet_forces(lmp, elements, potential()):
            lmp.commands_list([*earlier[count:], "run 3"])
            ends.append(final_state(lmp, elements)[0].positions)
    np.testing.assert_array_equal(*ends)


@pytest.mark.parametrize(("margin", "atoms_left"), [(-0.5, 7), (0.5, 8)])
def test_a_trial_removal_costs_the_models_energy(margin, atoms_left):
    crystal = bulk("Si", cubic=True)
    whole, less_one = potential().evaluate([crystal, crystal[1:]])
    lmp, elements = loaded(crystal)
    lmp.commands_list(["pair_style hybrid zero 2.0", "pair_coeff * * zero", "region one sphere 0 0 0 0.5"])
    lmp.commands_list(["change_box all x delta -1 -1 y delta -1 -1 z delta -1 -1"])
    with pet_forces(lmp, elements, potential()):
        chemical_potential = whole.energy - less_one.energy + margin
        lmp.commands_list([f"fix mc all gcmc 1 6 0 1 1 300 {chemical_potential} 0 region one", "run 1"])
    assert lmp.get_natoms() == atoms_left


def test_charge_and_spin():
    ion = reference.ion()
    lmp, elements = loaded(ion)
    with pet_forces(lmp, elements, potential(CONDITIONED), **ion.info):
        lmp.command("run 0")
        assert_matches_ase(ion, *final_state(lmp, elements)[1:], model=CONDITIONED)


@pytest.mark.parametrize("command", ["run 0", "run 50", "minimize 0 0 50 50"])
def test_a_failure_halts_the_run_and_is_raised(command):
    lmp, _ = loaded(reference.compressed())
    with pytest.raises(StructureError, match="lacks Au"), pet_forces(lmp, ["Au"], potential()):
        lmp.command(command)
    assert lmp.extract_global("ntimestep") <= 1
    assert np.isnan(lmp.last_thermo()["PotEng"])
    assert np.isnan(by_id(lmp, lmp.numpy.extract_atom("f"))).all()


def test_lammps_can_go_on_after_a_failure():
    atoms = reference.compressed()
    lmp, elements = loaded(atoms)
    with pytest.raises(StructureError), pet_forces(lmp, ["Au"], potential()):
        lmp.command("run 50")
    with pet_forces(lmp, elements, potential()):
        lmp.command("run 2")
        assert_matches_ase(atoms, *final_state(lmp, elements)[1:])


@pytest.mark.parametrize("command", ["run 50", "minimize 0 0 50 50"])
def test_an_interrupt_halts_the_run_at_once(command, monkeypatch):
    evaluate, steps = potential().evaluate, []

    def interrupted(structures):
        steps.append(lmp.extract_global("ntimestep"))
        if len(steps) == 4:
            raise KeyboardInterrupt
        return evaluate(structures)

    monkeypatch.setattr(potential(), "evaluate", interrupted)
    lmp, elements = loaded(reference.compressed())
    with pytest.raises(KeyboardInterrupt), pet_forces(lmp, elements, potential()):
        lmp.commands_list(["fix md all nve", command])
    assert len(steps) == 4
    assert lmp.extract_global("ntimestep") <= steps[-1] + 1


BOX = ("region box block 0 5 0 5 -0.5 0.5", "create_box 2 box")


@pytest.mark.parametrize(
    ("commands", "elements", "message"),
    [
        (["units metal"], ["Na", "Cl"], "no box"),
        (BOX, ["Na", "Cl"], "metal or real, not lj"),
        (["units metal", "dimension 2", *BOX], ["Na", "Cl"], "3 dimensions"),
        (["units metal", *BOX, "fix frozen all setforce 0 0 0"], ["Na", "Cl"], r"frozen \(setforce\) after"),
        (["units metal", *BOX, "fix mean all ave/time 1 1 1 c_thermo_pe"], ["Na", "Cl"], r"mean \(ave/time\) after"),
        (["units metal", *BOX, "fix tripet all external pf/array 1"], ["Na", "Cl"], "already"),
        (["units metal", *BOX], ["Na"], "each of the 2 atom types"),
        (["units metal", *BOX], ["Na", "CL"], "chemical symbol"),
        (["units metal", *BOX], "CO", "must list"),
    ],
)
def test_refusals(commands, elements, message):
    with pytest.raises(InputError, match=message), pet_forces(start_lammps(*commands), elements, potential()):
        pass


@pytest.mark.parametrize(
    "command",
    [
        "compute asks all born/matrix numdiff 1e-4 virial",
        "compute asks all group/group all",
        "compute asks all pair zero",
        "compute asks all pair/local eng",
        "compute asks all stress/mop x center conf",
        "compute asks all stress/cartesian x 1.0 NULL 0",
        "compute asks all hma bath u",
        "compute asks all fep/ta 300 xy 1.001",
        "compute asks all pe pair",
        "compute asks all pe/atom pair bond",
        "compute asks all pressure NULL pair kspace",
        "compute asks all stress/atom NULL pair",
        "compute asks all centroid/stress/atom NULL pair",
        "fix asks all numdiff 1 1e-4",
        "fix asks all numdiff/virial 1 1e-4",
        "fix asks all widom 1 1 1 29 300",
        "fix asks all gcmc 1 1 0 1 1 300 -4 0",
    ],
)
def test_what_asks_the_pair_style_alone_stops_the_run(command):
    lmp, elements = loaded(reference.compressed(), first="atom_modify map yes")
    named = rf"{command.split()[0]} asks \({command.split()[3]}\)"
    with pytest.raises(InputError, match=named), pet_forces(lmp, elements, potential()):
        lmp.commands_list(["fix bath all nvt temp 300 300 0.1", "velocity all create 300 1"])
        # The ID belongs to something harmless in the first run.
        lmp.commands_list(["compute asks all pe", "run 0", "uncompute asks", command, "run 5"])
    assert lmp.extract_global("ntimestep") <= 1


def test_keywords_that_include_the_model_or_leave_out_pairs_are_allowed():
    lmp, elements = loaded(reference.compressed())
    computes = ["pe pair fix", "pressure thermo_temp ke", "pe/atom pair fix", "stress/atom NULL pair fix", "pe bond"]
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list([*(f"compute c{index} all {words}" for index, words in enumerate(computes)), "run 0"])
        energy = lmp.extract_compute("c0", LMP_STYLE_GLOBAL, LMP_TYPE_SCALAR)
    assert energy == pytest.approx(reference.calculator().get_potential_energy(reference.compressed()))


def test_the_dynamical_matrix_is_the_models():
    atoms = reference.compressed()
    lmp, elements = loaded(atoms, first="atom_modify map yes")
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list(["group one id 1", "dynamical_matrix one regular 1e-4 file matrix.txt"])
    expected = tripet.hessian(atoms, potential(), indices=[0]) / atoms.get_masses()[0]
    np.testing.assert_allclose(np.loadtxt("matrix.txt"), expected, atol=1e-3)


@pytest.mark.parametrize("suffix", ["on", "off"])
def test_the_fix_takes_no_suffix_and_later_commands_do(suffix, monkeypatch):
    """This build has no KOKKOS, and no `external/omp`. So a fix that does have that suffix shows the setting."""
    lmp, elements = loaded(reference.compressed(), first="package omp 1")
    lmp.commands_list(["suffix omp", f"suffix {suffix}"])
    command = lmp.command
    monkeypatch.setattr(
        lmp, "command", lambda line: command("fix with all nve" * ("external" in line)) or command(line)
    )
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list(["fix after all nve", "info fixes out overwrite fixes.txt"])
    styles = dict(re.findall(r"(\S+), +style = (\S+),", Path("fixes.txt").read_text()))
    assert (styles["with"], styles["after"]) == ("nve", "nve/omp" if suffix == "on" else "nve")


def test_respa_is_refused():
    lmp, elements = loaded(reference.compressed())
    with pytest.raises(InputError, match="respa"), pet_forces(lmp, elements, potential()):
        lmp.commands_list(["run_style respa 2 2", "fix md all nve", "run 5"])
    assert lmp.extract_global("ntimestep") <= 1


def test_example_on_two_ranks():
    check = "\nimport torch.distributed\nprint('ranks', torch.distributed.get_world_size())"
    run = reference.mpirun(2, sys.executable, "-c", reference.example("lammps") + check)
    assert run.returncode == 0 and run.stdout.count("ranks 2") == 2, run.stderr


def test_example():
    variables = reference.run_example("lammps")
    end, _, forces = final_state(variables["lmp"], ["Si"])
    assert_matches_ase(end, variables["energy"], forces, tolerance=FP32)
