"""The CPU's hand-written FP32 gradients, against autograd in float64."""

import gc
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import VARIANTS, checkpoint_path, structure
from strategies import structures

import tripet
from tripet.backends.cpu.ops import CpuOps
from tripet.backends.plain import pairs as plain_pairs
from tripet.engine import planning
from tripet.structures.packing import pack
from tripet.structures.system import Flag

FRAMES = ["water_24", "isolated_atom", "cluster_and_far_atom", "fcc_primitive", "alloy_32", "dimer"]


@cache
def load(variant, precision, **options):
    return tripet.load(checkpoint_path(variant), device="cpu", precision=precision, **options)


def assert_matches_autograd(variant, frames, **options):
    by_hand, exact = (load(variant, precision, **options).evaluate(frames) for precision in ("fp32", "fp64"))
    for own, expected in zip(by_hand, exact, strict=True):
        for name in ("energies", "forces", "stresses", "features"):
            if (values := getattr(expected, name)) is not None:
                tolerance = 1e-5 * max(np.abs(values).max(), 1)
                np.testing.assert_allclose(getattr(own, name), values, rtol=0, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("in_parts", [False, True])
def test_every_variant(variant, in_parts, monkeypatch):
    if in_parts:
        monkeypatch.setitem(planning._LARGEST_PART, "cpu", 2**20)
    assert_matches_autograd(variant, [*map(structure, FRAMES)])
    assert (load(variant, "fp32").statistics["parts"] > 1) == in_parts


@pytest.mark.parametrize("direct", ["stress", True])
def test_direct_heads_and_features(direct):
    assert_matches_autograd("like_mad_1p5", [*map(structure, FRAMES)], non_conservative=direct, features=True)


@given(st.lists(structures(), min_size=1, max_size=4))
def test_any_batch(frames):
    assert_matches_autograd("solver", frames)


def test_the_sums_are_the_same_in_torch_as_in_numpy(monkeypatch):
    """A GPU without the kernels takes them in torch."""
    frames, potential = [*map(structure, FRAMES), structure("dimer")], load("zbl", "fp64")
    frames[-1].positions[:] = 0
    usual = potential.compute(pack(frames, potential.device))
    monkeypatch.setattr(plain_pairs, "numpy_on_cpu", lambda values: values)
    in_torch = potential.compute(pack(frames, potential.device))
    assert usual.flags.tolist() == [0] * len(FRAMES) + [Flag.NOT_FINITE]
    torch.testing.assert_close(in_torch[:7], usual[:7], rtol=1e-14, atol=1e-14, equal_nan=True)


def test_a_step_frees_its_activations_without_a_collection():
    potential = load("solver", "fp32")
    gc.collect()
    gc.disable()
    try:
        potential.evaluate([structure("water_24")])
        assert not [thing for thing in gc.get_objects() if type(thing) is CpuOps]
    finally:
        gc.enable()
