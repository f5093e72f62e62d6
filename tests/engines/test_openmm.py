# ruff: noqa: E402
import pytest

MLPotential = pytest.importorskip("openmmml").MLPotential

import numpy as np
import openmm
from ase import units
from engines import reference
from engines.reference import FP32, assert_matches_ase, each_crystal, moved
from openmm import app, unit

KJ_PER_MOL = units.kJ / units.mol


def periodic_system(atoms):
    topology = app.Topology()
    residue = topology.addResidue("ALL", topology.addChain())
    for symbol in atoms.symbols:
        topology.addAtom(symbol, app.Element.getBySymbol(symbol), residue)
    topology.setPeriodicBoxVectors(atoms.cell.array * unit.angstrom)
    atoms = atoms.copy()
    atoms.calc = reference.calculator()
    return MLPotential("ase").createSystem(topology, aseAtoms=atoms)


def start_context(system, atoms):
    context = openmm.Context(system, openmm.VerletIntegrator(0.001), openmm.Platform.getPlatform("Reference"))
    context.setPositions(atoms.positions * unit.angstrom)
    return context


def final_state(start, context):
    state = context.getState(positions=True, energy=True, forces=True)
    return (
        moved(start, state.getPositions(asNumpy=True).value_in_unit(unit.angstrom)),
        state.getPotentialEnergy().value_in_unit(unit.kilojoule_per_mole) * KJ_PER_MOL,
        state.getForces(asNumpy=True).value_in_unit(unit.kilojoule_per_mole / unit.angstrom) * KJ_PER_MOL,
    )


@each_crystal
def test_md_and_the_barostats_pressure(crystal):
    start = crystal()
    system, barostat = periodic_system(start), openmm.MonteCarloBarostat(1.0, 300, 0)
    system.addForce(barostat)
    context = start_context(system, start)
    context.getIntegrator().step(10)
    end, *results = final_state(start, context)
    assert np.abs(end.positions - start.positions).max() > 1e-4
    assert_matches_ase(end, *results)
    context.setVelocities(np.zeros((len(start), 3)))
    pressure = barostat.computeCurrentPressure(context).value_in_unit(unit.bar) * units.bar
    assert pressure > 0.01
    # OpenMM takes a finite difference of the energy.
    assert pressure == pytest.approx(reference.pressure(end), rel=1e-3)


def test_a_system_survives_serialisation():
    atoms = reference.triclinic()
    system = openmm.XmlSerializer.deserialize(openmm.XmlSerializer.serialize(periodic_system(atoms)))
    assert_matches_ase(*final_state(atoms, start_context(system, atoms)))


def test_example():
    variables = reference.run_example("openmm")
    assert_matches_ase(*final_state(variables["atoms"], variables["simulation"].context), tolerance=FP32)
