"""A step must fit a CUDA graph. Without a GPU, these tests watch for what would not."""

import numpy as np
import pytest
import torch
from ase.constraints import FixAtoms, FixBondLengths
from hops import adatom_hop
from oracle import checkpoint_path, structure
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tripet
from tripet.engine.loop import Loop
from tripet.engine.potential import Potential

FORBIDDEN = """_local_scalar_dense lift_fresh nonzero masked_select unique repeat_interleave index_add index_put
scatter_add rand normal linalg_inv linalg_solve linalg_det linalg_eig linalg_matrix_exp"""
NVT = {"ensemble": "nvt", "temperature": 300}
DYNAMICS = [{"ensemble": "nve"}, NVT, NVT | {"thermostat": "csvr"}, NVT | {"ensemble": "npt", "barostat": "full"}]
RELAXATIONS = [{"optimizer": name, "cell": cell} for name in ("lbfgs", "fire2") for cell in (False, True)]


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        assert not any(word in name for word in FORBIDDEN.split()), name
        assert not (name.startswith("cumsum") and args[0].is_floating_point())
        assert not (name.startswith("index.") and any(at is not None and at.dtype == torch.bool for at in args[1]))
        self.kernels += not operation.is_view
        return operation(*args, **kwargs or {})


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("numpy", "tolist", "cpu", "__array__", "from_numpy")
        return function(*args, **kwargs or {})


@pytest.fixture
def kernels(monkeypatch):
    """Has every step watched, after a trial that is undone as a replayed loop would. Gives each step's kernel count."""
    counts = []

    def loop(potential, system, step, state):
        def watched(compute):
            saved, outputs = [tensor.clone() for tensor in (*system, *state)], []
            step(lambda: outputs.append(compute()) or outputs[0])
            for tensor, before in zip((*system, *state), saved, strict=True):
                tensor.copy_(before)
            with NoReads(), Watch() as watch:
                step(outputs.pop)
            counts.append(watch.kernels)

        return Loop(watched, lambda: potential.compute(system))

    return lambda: monkeypatch.setattr(Potential, "loop", loop) or counts


def starts():
    return [structure("chno_periodic"), structure("fcc_primitive") * (2, 1, 1)]


def assert_same(frames, expected, tolerance):
    for frame, other in zip(frames, expected, strict=True):
        np.testing.assert_allclose(frame.positions, other.positions, rtol=0, atol=tolerance)
        np.testing.assert_allclose(frame.cell, other.cell, rtol=0, atol=tolerance)
        assert frame.info == pytest.approx(other.info, rel=100 * tolerance, abs=100 * tolerance)


@pytest.mark.parametrize("options", DYNAMICS)
def test_dynamics_keeps_all_its_state_in_its_tensors_and_reads_none(tiny, kernels, options):
    expected, counts = list(tripet.md(starts(), tiny, steps=3, **options)), kernels()
    assert_same(tripet.md(starts(), tiny, steps=3, **options), expected, 0)
    assert len(counts) == 3 and (options not in DYNAMICS[:2] or max(counts) <= 14)


@pytest.mark.parametrize("options", RELAXATIONS)
def test_a_relaxation_keeps_all_its_state_in_its_tensors_and_reads_none(tiny, kernels, options):
    expected, counts = tripet.relax(starts(), tiny, steps=3, **options), kernels()
    assert_same(tripet.relax(starts(), tiny, steps=3, **options), expected, 0)
    assert len(counts) >= 4


def test_a_band_keeps_all_its_state_in_its_tensors_and_reads_none(demo, kernels):
    initial, final = zip(adatom_hop("Cu"), adatom_hop("Pt"), strict=True)
    expected, counts = tripet.neb(initial, final, demo, fmax=0.5, images=4), kernels()
    for band, other in zip(tripet.neb(initial, final, demo, fmax=0.5, images=4), expected, strict=True):
        assert_same(band.images, other.images, 0)
    assert counts and expected[0].steps > 1


def with_extras(**options):
    potential = tripet.load(checkpoint_path("like_mad_1p5"), uncertainty=True, features=True, **options)
    return [*tripet.relax(starts(), potential, steps=2), *tripet.md(starts(), potential, steps=2, **NVT)]


def assert_same_extras(frames, expected, tolerance):
    assert_same(frames, expected, tolerance)
    for frame, other in zip(frames, expected, strict=True):
        for name in ("energy_uncertainties", "features"):
            scale = 10 * tolerance * abs(other.arrays[name]).max()
            np.testing.assert_allclose(frame.arrays[name], other.arrays[name], rtol=0, atol=scale)


def test_uncertainty_and_features_stay_within_the_step(kernels):
    expected, counts = with_extras(device="cpu"), kernels()
    assert_same_extras(with_extras(device="cpu"), expected, 0)
    assert counts


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:a step could not be captured")
def test_replayed_uncertainty_and_features_are_those_of_the_cpu():
    assert_same_extras(with_extras(device="cuda"), with_extras(device="cpu", precision="fp64"), 1e-4)


@pytest.fixture(scope="module")
def on_gpu():
    return tripet.load(checkpoint_path("solver"), device="cuda")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:a step could not be captured")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("options", DYNAMICS)
def test_replayed_dynamics_is_that_of_the_cpu(tiny, on_gpu, options, count):
    captures, options = on_gpu.statistics["captures"], options | {"steps": 12, "replicas": 2, "timestep": 0.2}
    frames = list(tripet.md(starts()[:count], on_gpu, **options))
    assert on_gpu.statistics["captures"] > captures
    assert_same(frames, tripet.md(starts()[:count], tiny, **options), 1e-5)
    assert_same(frames[-2:], list(tripet.md(starts()[:count], on_gpu, interval=5, **options))[-2:], 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:a step could not be captured")
@pytest.mark.parametrize("constraints", [[], [FixAtoms([0])], [FixBondLengths([(0, 1)])]])
@pytest.mark.parametrize("options", RELAXATIONS)
def test_a_replayed_relaxation_is_that_of_the_cpu(tiny, on_gpu, monkeypatch, options, constraints):
    monkeypatch.setattr(on_gpu, "batch_atoms", 30)
    structures = [*starts(), *starts(), *starts(), *starts()]
    structures[2].constraints = constraints
    assert_same(*(tripet.relax(structures, potential, steps=4, **options) for potential in (on_gpu, tiny)), 1e-4)
