from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import seeds

from tripet.backends.cpu import edge_set as cpu_edge_set
from tripet.checkpoint.seeded import SHAPES
from tripet.ops import radii
from tripet.ops.pair_list import PairList

ATOMS = 5


def random_pairs(seed, count):
    random = np.random.default_rng(seed)
    centres, distances = np.sort(random.integers(ATOMS, size=count)), 7.5 * random.random(count) ** (1 / 3)
    return torch.from_numpy(centres), torch.from_numpy(distances).requires_grad_()


def test_differentiating_the_solver_twice_is_an_error():
    centres, distances = random_pairs(0, 200)
    total = radii.atom_radii(centres, distances, ATOMS, SHAPES["xs"]).square().sum()
    assert torch.autograd.grad(total, distances, retain_graph=True)[0].any()
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.autograd.grad(total, distances, create_graph=True)


@given(seeds, st.integers(0, 600), st.sampled_from([0.5, 1.0]))
def test_the_solver_gives_what_all_its_rounds_would_in_torch(seed, count, width):
    """A CPU runs the rounds in NumPy and a GPU in torch, and both stop once the radii have settled."""
    (centres, distances), hypers = random_pairs(seed, count), replace(SHAPES["xs"], cutoff_width_adaptive=width)

    def solve():
        found = radii.atom_radii(centres, distances, ATOMS, hypers)
        return found, *torch.autograd.grad(found.sum(), distances)

    usual = solve()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(radii, "numpy_on_cpu", lambda values: values)
        patch.setattr(radii, "_SETTLED_STEP", 0)
        torch.testing.assert_close(usual, solve(), rtol=0, atol=1e-10)


@given(seeds, st.integers(0, 600), st.sampled_from([0.5, 1.0]), st.sampled_from([0.01, 16, 10_000]))
def test_the_solvers_hand_written_gradient_is_autograds(seed, count, width, wanted):
    """The fewest and the most neighbours take radii to their bounds."""
    centres, distances = random_pairs(seed, count)
    hypers = replace(SHAPES["xs"], cutoff_width_adaptive=width, num_neighbors_adaptive=wanted)
    found = radii.atom_radii(centres, distances, ATOMS, hypers)
    near = PairList(centres.numpy(), None, None, distances.detach().numpy())
    by_hand = [*map(torch.from_numpy, cpu_edge_set._radii_and_pulls(near, ATOMS, hypers))]
    torch.testing.assert_close(by_hand, [found, *torch.autograd.grad(found.sum(), distances)], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("function", ["Bump", "Cosine"])
def test_the_cutoffs_hand_written_gradient_is_autograds(function):
    depths = torch.tensor([1e-8, 1e-3, 0.1, 0.5, 0.9, 0.999, 1, 3], dtype=torch.float64, requires_grad=True)
    found = radii.log_cutoff_weight(depths, function)
    by_hand = [*map(torch.from_numpy, cpu_edge_set._log_weights_and_slopes(depths.detach().numpy(), function))]
    torch.testing.assert_close(by_hand, [found, *torch.autograd.grad(found.sum(), depths)], rtol=1e-12, atol=1e-12)
