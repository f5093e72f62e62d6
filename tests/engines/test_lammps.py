# ruff: noqa: E402
import pytest

lammps = pytest.importorskip("lammps").lammps

import os
import subprocess
import sys

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import fcc111
from engines import reference
from engines.reference import CONDITIONED, FP32, assert_matches_ase, each_crystal, potential
from lammps import LMP_STYLE_ATOM, LMP_STYLE_GLOBAL, LMP_TYPE_ARRAY, LMP_TYPE_VECTOR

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


def loaded(atoms, style="metal"):
    """LAMMPS with these atoms, and its types' elements: in reverse alphabetical order, unlike any default."""
    elements = sorted(set(atoms.symbols), reverse=True)
    ase.io.write("atoms.data", atoms, format="lammps-data", specorder=elements, masses=True, units=style)
    lmp = start_lammps(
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


def test_per_atom_energies_are_given_and_virials_are_not():
    atoms = reference.triclinic()
    lmp, elements = loaded(atoms)
    with pet_forces(lmp, elements, potential()):
        lmp.commands_list(["compute e all pe/atom", "compute s all stress/atom NULL virial"])
        lmp.commands_list(["dump both all custom 1 atoms.dump id c_e c_s[1]", "run 0"])
        energies = by_id(lmp, lmp.numpy.extract_compute("e", LMP_STYLE_ATOM, LMP_TYPE_VECTOR))
        assert np.isnan(lmp.numpy.extract_compute("s", LMP_STYLE_ATOM, LMP_TYPE_ARRAY)[: len(atoms)]).all()
    np.testing.assert_allclose(energies, reference.calculator().get_potential_energies(atoms), rtol=0, atol=TOLERANCE)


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
        (["units metal", *BOX, "fix frozen all setforce 0 0 0"], ["Na", "Cl"], r"inside the block.*\(frozen\)"),
        (["units metal", *BOX], ["Na"], "each of the 2 atom types"),
        (["units metal", *BOX], ["Na", "CL"], "chemical symbol"),
        (["units metal", *BOX], "CO", "must list"),
    ],
)
def test_refusals(commands, elements, message):
    with pytest.raises(InputError, match=message), pet_forces(start_lammps(*commands), elements, potential()):
        pass


def test_respa_is_refused():
    lmp, elements = loaded(reference.compressed())
    with pytest.raises(InputError, match="respa"), pet_forces(lmp, elements, potential()):
        lmp.commands_list(["run_style respa 2 2", "fix md all nve", "run 5"])
    assert lmp.extract_global("ntimestep") <= 1


def test_two_ranks_are_refused():
    local_only = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm"}
    as_any_user = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "--oversubscribe", "-n", "2", sys.executable, "-c", reference.example("lammps")]
    run = subprocess.run(
        command, env=os.environ | local_only | as_any_user, capture_output=True, text=True, timeout=120
    )
    assert run.returncode != 0
    assert "one MPI rank, not 2" in run.stderr


def test_example():
    variables = reference.run_example("lammps")
    end, _, forces = final_state(variables["lmp"], ["Si"])
    assert_matches_ase(end, variables["energy"], forces, tolerance=FP32)
