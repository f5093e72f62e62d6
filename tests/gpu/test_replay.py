"""Capacity classes, their CUDA graphs, and captures that go wrong."""

import gc
import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet
from oracle import assert_same, checkpoint_path, structure
from torch.profiler import ProfilerActivity, profile

import tripet
from tripet.ase import PETCalculator
from tripet.bench.workloads import crystals
from tripet.engine.core import Core
from tripet.engine.potential import open_checkpoint
from tripet.files.reading.structures import read_structure
from tripet.structures.packing import pack

pytestmark = pytest.mark.gpu

DEMO = open_checkpoint("demo")


def squeezed(atoms, factor):
    atoms = atoms.copy()
    atoms.set_cell(atoms.cell * factor, scale_atoms=True)
    return atoms


def test_bits_do_not_depend_on_what_came_before_or_on_replay(monkeypatch):
    water = read_structure("water192")
    frames = [*crystals(30), squeezed(water, 3), water[:-3], water, squeezed(water, 0.5), water.repeat(2)]
    forward, backward, unreplayed = (tripet.load(DEMO) for _ in range(3))
    monkeypatch.setattr(unreplayed._engine.replayer, "_pool", None)
    later = [backward.evaluate([atoms])[0] for atoms in frames[::-1]][::-1]
    for atoms, expected in zip(frames, later, strict=True):
        assert_same(forward.evaluate([atoms])[0], expected, 0)
        assert_same(unreplayed.evaluate([atoms])[0], expected, 0)
    assert unreplayed.statistics["captures"] == 0 < forward.statistics["captures"] < 15


def test_freeing_memory_gives_it_back_and_changes_no_result():
    frames, potential = [read_structure("water192")] * 40, tripet.load(DEMO)
    expected = potential.evaluate(frames)[0]
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    potential.free_memory()
    assert torch.cuda.memory_reserved() < held - 2**30
    assert_same(potential.evaluate(frames)[0], expected, 0)


def test_memory_stays_flat_over_structures_of_every_size():
    random, potential = np.random.default_rng(0), tripet.load(DEMO)
    sources = [read_structure("water192").repeat((3, 1, 1)), read_structure("cantor539")]

    def run(count):
        for size in random.integers(2, 501, count):
            source = sources[random.integers(2)]
            atoms = Atoms(source.numbers[:size], source.positions[:size], cell=source.cell, pbc=bool(size % 2))
            potential.evaluate([atoms])
        return torch.cuda.memory_reserved(), psutil.Process().memory_info().rss, potential.statistics["captures"]

    device, host, captures = run(4000)
    later = run(16000)
    print(f"device {device} to {later[0]}, host {host} to {later[1]}, captures {captures} to {later[2]}")
    assert later[0] <= 1.05 * device and later[1] <= host + 2**25 and later[2] <= captures + 5


def test_graphs_that_die_during_a_capture_do_not_ruin_it(monkeypatch):
    compute, doomed = Core.compute, []

    def compute_amid_garbage(*arguments):
        if torch.cuda.is_current_stream_capturing():
            doomed.clear()
            gc.collect()
        compute(*arguments)

    monkeypatch.setattr(Core, "compute", compute_amid_garbage)
    for _ in range(10):
        atoms = structure("water_24")
        atoms.calc = PETCalculator(DEMO)
        dynamics = VelocityVerlet(atoms, 0.1 * units.fs)
        dynamics.attach(dynamics.get_time)
        dynamics.run(3)
        assert atoms.calc.potential.statistics["captures"] == 1
        doomed.append(dynamics)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("mishap", [torch.cuda.synchronize, lambda: torch.empty(2**42, device="cuda"), interrupt])
def test_a_capture_that_fails_leaves_everything_usable(monkeypatch, mishap):
    atoms, potential, seeded = structure("water_24"), tripet.load(DEMO), Core.seeded
    (expected,) = tripet.load(DEMO).evaluate([atoms])

    def failing(*arguments):
        if torch.cuda.is_current_stream_capturing():
            mishap()
        return seeded(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Core, "seeded", failing)
        if mishap is interrupt:
            with pytest.raises(KeyboardInterrupt):
                potential.evaluate([atoms])
        else:
            with pytest.warns(UserWarning, match="could not be captured"):
                assert_same(potential.evaluate([atoms])[0], expected, 0)
    assert torch.randn(4, device="cuda").isfinite().all() and gc.isenabled()
    torch.cuda.empty_cache()
    assert_same(potential.evaluate([atoms])[0], expected, 0)
    assert potential.statistics["captures"] == 1


def test_a_loop_that_overflows_takes_its_steps_again():
    def energies(make_loop):
        system = pack([squeezed(read_structure("water192").repeat((2, 2, 2)), 1.5)], potential.device)
        history = system.positions.new_zeros(12)

        def step(compute):
            history.copy_(torch.cat([history[1:], compute().energy]))
            system.positions.mul_(0.93), system.cells.mul_(0.93)

        make_loop(system, step, [history])
        return history.tolist()

    potential = tripet.load(DEMO)
    replayed = energies(lambda *arguments: potential.loop(*arguments).run(12))
    assert potential.statistics["captures"] > 1
    assert replayed == energies(lambda system, step, _: [step(lambda: potential.compute(system)) for _ in range(12)])


def test_direct_forces_save_nothing_for_a_gradient():
    def peak(**options):
        potential = tripet.load(checkpoint_path("like_mad_1p5"), **options)
        potential.evaluate([structure("water_24")])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        potential.evaluate([structure("water_24").repeat(6)])
        return torch.cuda.max_memory_allocated() - before

    assert peak(non_conservative=True) < 0.6 * peak(non_conservative="stress")


def test_no_positions_cross_to_the_host_under_torchsim(monkeypatch, tmp_path):
    """TorchSim needs a newer torch than tripet does, so a stand-in calls the adapter as TorchSim would."""

    interface = type("ModelInterface", (torch.nn.Module,), {"dtype": property(lambda self: self._dtype)})
    monkeypatch.setitem(sys.modules, "torch_sim", SimpleNamespace(SimState=object))
    monkeypatch.setitem(sys.modules, "torch_sim.models.interface", SimpleNamespace(ModelInterface=interface))
    monkeypatch.setitem(sys.modules, "tripet.adapters.torchsim", None)
    del sys.modules["tripet.adapters.torchsim"]
    from tripet.adapters.torchsim import PETModel

    frames, model = [read_structure("water192"), structure("water_24")], PETModel(DEMO)
    system = pack(frames, model.potential.device)
    state = SimpleNamespace(
        positions=system.positions,
        atomic_numbers=system.numbers.long(),
        row_vector_cell=system.cells.mT.contiguous().mT,
        pbc=system.periodic,
        n_systems=2,
        n_atoms_per_system=system.starts.diff().long(),
    )
    model(state)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        outputs = model(state)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    crossed = [event["args"]["bytes"] for event in events if event["name"].startswith(("Memcpy DtoH", "Memcpy HtoD"))]
    assert 0 < sum(crossed) < 512 < system.positions.nbytes and outputs["forces"].is_cuda
    expected = np.concatenate([result.forces for result in model.potential.evaluate(frames)])
    np.testing.assert_array_equal(outputs["forces"].cpu(), expected)


@pytest.mark.parametrize("variant", ["like_mad_1p5", "legacy", "conditioning"])
def test_a_captured_step_goes_on_with_refreshed_weights(variant):
    options = {"non_conservative": "forces"} if variant == "like_mad_1p5" else {}
    potential, atoms = tripet.load(checkpoint_path(variant), **options), structure("water_24")
    before, random = potential.evaluate_one(atoms), torch.Generator().manual_seed(0)
    weights = {
        name: weight * (1 + 0.1 * torch.randn(weight.shape, generator=random)) if weight.is_floating_point() else weight
        for name, weight in potential.checkpoint.weights.items()
    }
    core = potential._engine.core
    with core.backend.running():
        core.refresh(weights)
    after = potential.evaluate_one(atoms)
    assert_same(after, tripet.load(replace(potential.checkpoint, weights=weights), **options).evaluate_one(atoms), 0)
    assert after.energy != before.energy and potential.statistics["captures"] == 1
