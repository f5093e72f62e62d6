import pytest

pytest.importorskip("ipi")

import subprocess
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import fcc111
from engines import reference
from engines.reference import CONDITIONED, FP32, assert_matches_ase, calculator, each_crystal, moved, potential
from ipi.scripting import InteractiveSimulation, motion_nvt_xml, simulation_xml
from ipi.utils.units import unit_to_internal
from oracle import checkpoint_path

from tripet.adapters import i_pi
from tripet.adapters.i_pi import BOHR, HARTREE, PETDriver
from tripet.engine.potential import Potential
from tripet.errors import InputError

# i-PI's unit constants agree with each other to seven digits.
TOLERANCE = 2e-6
BEADS = 4


def path_integral_input(atoms, forcefield, **options):
    motion = motion_nvt_xml(timestep=0.05, path_integrals=True)
    return simulation_xml([atoms] * BEADS, forcefield, motion, temperature=300, **options)


def ask(driver, atoms):
    energy, forces, _, _ = driver(atoms.cell.T / BOHR, atoms.positions / BOHR)
    return energy * HARTREE, forces * HARTREE / BOHR


@each_crystal
def test_path_integral_md_batches_its_beads(crystal, monkeypatch):
    start, sizes, evaluate = crystal(), [], Potential.evaluate
    start.write("start.xyz")
    forcefield = f"""<ffdirect name="pet">
        <pes>custom</pes> <pes_path>{i_pi.__file__}</pes_path> <batch_size>{BEADS}</batch_size>
        <parameters>{{template: start.xyz, model: demo, precision: fp64}}</parameters>
    </ffdirect>"""
    with monkeypatch.context() as patch:
        patch.setattr(Potential, "evaluate", lambda self, beads: sizes.append(len(beads)) or evaluate(self, beads))
        simulation = InteractiveSimulation(path_integral_input(start, forcefield))
        simulation.run(5)
    assert set(sizes) == {BEADS}
    virials = np.array(simulation.syslist[0].forces.virs) / unit_to_internal("energy", "electronvolt", 1.0)
    for bead, upper_triangle in zip(simulation.get_structures(), virials, strict=True):
        end = moved(start, bead.positions, bead.cell)
        stress = -(np.triu(upper_triangle) + np.triu(upper_triangle, 1).T) / end.cell.volume
        reference.assert_compressed_run(start, end, bead.get_potential_energy(), bead.get_forces(), stress, TOLERANCE)


def test_the_socket_client_in_the_manual():
    start = reference.triclinic()
    start.write("water.xyz")
    forcefield = f"""<ffsocket name="pet" mode="unix">
        <address>pet</address> <batch_size>{BEADS}</batch_size>
    </ffsocket>"""
    output = """<output prefix="run">
        <properties stride="1" filename="out">[potential{electronvolt}, virial_md{ev/ang3}]</properties>
        <trajectory stride="1" filename="x" format="ase">positions</trajectory>
    </output>"""
    text = path_integral_input(start, forcefield, output=output)
    Path("input.xml").write_text(text.replace("</simulation>", "<total_steps>3</total_steps></simulation>"))
    with subprocess.Popen(["i-pi", "-S", "./", "input.xml"]) as server:
        try:
            deadline = time.monotonic() + 60
            while not Path("pet").exists() and time.monotonic() < deadline:
                time.sleep(0.1)
            subprocess.run(f"{reference.example('ipi-client').strip()} -S ./", shell=True, check=True, timeout=120)
            server.wait(60)
        finally:
            server.kill()
    energy, xx, yy, zz, xy, xz, yz = np.loadtxt("run.out")[-1]
    beads = [moved(start, ase.io.read(f"run.x_{bead}.extxyz").positions) for bead in range(BEADS)]
    assert np.abs(beads[0].positions - beads[1].positions).max() > 1e-4
    assert energy == pytest.approx(np.mean([calculator().get_potential_energy(bead) for bead in beads]), abs=FP32)
    # i-PI sums this property over the beads.
    stress = np.sum([calculator().get_stress(bead) for bead in beads], axis=0)
    np.testing.assert_allclose([xx, yy, zz, yz, xz, xy], -stress, rtol=0, atol=TOLERANCE)


def test_a_template_without_a_cell_is_periodic():
    atoms = reference.triclinic()
    Atoms(atoms.numbers, atoms.positions).write("plain.xyz", format="xyz", comment="# CELL(abcABC): 5 5 5 90 90 90")
    assert_matches_ase(atoms, *ask(PETDriver("plain.xyz", potential()), atoms))


def test_a_template_with_a_cell_sets_the_periodic_axes():
    slab = fcc111("Pt", (2, 2, 2), vacuum=1.0)
    assert_matches_ase(slab, *ask(PETDriver(slab, potential()), slab))


def test_charge_and_spin():
    ion = reference.ion()
    ion.write("ion.xyz")
    assert_matches_ase(ion, *ask(PETDriver("ion.xyz", potential(CONDITIONED)), ion), model=CONDITIONED)


def test_variant():
    driver = PETDriver(reference.ion(), checkpoint_path("energy_variant"), variant="pbe0")
    assert driver.potential.variant == "pbe0"


def test_a_template_of_another_size_is_refused():
    with pytest.raises(InputError, match="sent 8 atoms, but the template has 6"):
        ask(PETDriver(reference.ion(), potential()), reference.compressed())


def test_example():
    variables = reference.run_example("ipi")
    for bead in variables["simulation"].get_structures():
        end = moved(variables["water"], bead.positions)
        assert_matches_ase(end, bead.get_potential_energy(), bead.get_forces(), tolerance=FP32)
