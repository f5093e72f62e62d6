"""The gradient of a loss on energies, forces and stress, by the checkpoint's weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fused import load_fused
from oracle import VARIANTS, checkpoint_path, expected_files, read_cases, structure
from torch.autograd import forward_ad
from widening import wide_demo

import tripet
from tripet.backends.plain.ops import PlainOps
from tripet.bench.workloads import crystals
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.engine.passes import run_forward
from tripet.engine.potential import open_checkpoint
from tripet.model.folding import Folding
from tripet.numerics.precisions import PRECISIONS
from tripet.ops.edges import Edges, keys_of, select_edges
from tripet.structures.packing import pack
from tripet.structures.voigt import from_voigt
from tripet.training.dataset import Labels
from tripet.training.gradient import Room, _predict, add_gradient
from tripet.training.loss import Loss
from tripet.training.settings import TrainingSettings

SMALL = [structure("skewed_triclinic")[:3], structure("dimer")]
FRAMES = [structure(name) for name in ("chno_periodic", "molecule", "skewed_triclinic", "water_24")]

# Its nodes start in few enough dimensions for the fold to find their basis by a QR.
WIDTHS = {"d_pet": 8, "d_node": 32, "d_head": 8, "d_feedforward": 8, "num_heads": 2}
WITH_QR = seeded_checkpoint(replace(SHAPES["xs"], **WIDTHS), elements=(1, 6, 7, 8, 14))


class Problem:
    """A potential, some frames and seeded labels for them."""

    def __init__(self, potential, frames):
        self.core, checkpoint, device = potential._engine.core, potential.checkpoint, potential.device
        self.system, targets = pack(frames, device), checkpoint.select_targets({})
        exact = tripet.load(checkpoint, precision="fp64", device="cpu").evaluate(frames)
        stresses = [
            result.stress if atoms.pbc.all() else [np.nan] * 6 for result, atoms in zip(exact, frames, strict=True)
        ]
        values = [result.energy for result in exact], np.concatenate([result.forces for result in exact]), stresses
        random, sizes = np.random.default_rng(0), (0.3, 0.1, 0.003)
        noisy = (np.array(x) + random.normal(0, size, np.shape(x)) for x, size in zip(values, sizes, strict=True))
        self.labels = Labels(*(torch.from_numpy(x).to(device) for x in noisy))
        self.loss, self.counts = Loss(checkpoint, targets, TrainingSettings(), device), self.labels.forces.new_ones(3)
        self.weights = {
            name: x.to(device, self.core.backend.dtype)
            for name, x in checkpoint.weights.items()
            if x.is_floating_point()
        }
        with self.core.backend.running():
            lists = [
                self.core.backend.neighbor_list(self.core.reach, k * len(self.system.numbers), k * len(frames))
                for k in (1, 2)
            ]
            edges = potential._engine.planner.fitted_pairs(self.system, lists[0]).count_edges()
            getattr(lists[1], "match", lambda _: None)(lists[0])
        self.room = Room(*lists, edges + 16)

    def value(self, weights):
        with self.core.backend.running():
            self.core.refresh(weights)
            return self.loss(_predict(self.core, self.room, self.system, self.loss)[0], self.labels, self.counts).item()

    def gradient(self, find=None, **options):
        leaves = {name: weight.detach().requires_grad_() for name, weight in self.weights.items()}
        with self.core.backend.running():
            with torch.enable_grad():
                self.core.refresh(leaves)
            if find:
                find()
            else:
                _, flags = add_gradient(
                    self.core, self.room, self.system, self.labels, self.loss, self.counts, **options
                )
                assert not flags.any()
        return {name: leaf.grad.double().cpu() for name, leaf in leaves.items() if leaf.grad is not None}

    def double_backward(self):
        """For the plain backend: the loss is linear in dE/d(edge) about its present value, so differentiate that."""
        core, pairs = self.core, self.room.own.pairs(self.system)
        predicted, _ = _predict(core, self.room, self.system, self.loss)
        leaves = [values.requires_grad_() for values in (*predicted.by_gradient, *predicted.direct.values())]
        by_energy, by_force, by_stress, *by_direct = torch.autograd.grad(
            self.loss(predicted, self.labels, self.counts), leaves
        )
        near, owners, atoms = pairs.near, pairs.checked.structures.long(), len(self.system.numbers)
        strains = from_voigt(
            by_stress * torch.tensor([1, 1, 1, 0.5, 0.5, 0.5]) / predicted.volumes.clamp(min=1)[:, None]
        )
        moves = by_force[near.centres] - by_force[near.neighbors]
        moves += torch.einsum("pi,pij->pj", near.vectors, strains[owners[near.centres]])
        with forward_ad.dual_level():
            vectors = forward_ad.make_dual(near.vectors, moves)
            dual = select_edges(replace(near, vectors=vectors, distances=vectors.norm(dim=1)), atoms, core.hypers, None)
            inputs, tangents = zip(*map(forward_ad.unpack_dual, (dual.geometry, dual.log_weights)), strict=True)
        edges = Edges(dual.centres, dual.neighbors, dual.reverse, *(x.clone().requires_grad_() for x in inputs))
        keys = keys_of(slice(0, None), edges, pairs.checked.element_rows.long(), pairs.checked.condition_rows.long())

        def seeded_sum(seeds):
            ops = PlainOps(edges, keys, near.distances.new_zeros(atoms), PRECISIONS["fp64"])
            run_forward(core.seeded({head: x @ core.network.last_layers[head].T for head, x in seeds.items()}), ops, {})
            return sum(total for total, _ in ops.backward_by_weights())

        energy = seeded_sum({"energy": near.distances.new_ones(atoms, 1)})
        slopes = torch.autograd.grad(energy, (edges.geometry, edges.log_weights), create_graph=True)
        seeds = {
            head: x[owners] if head == "stress" else x for head, x in zip(predicted.direct, by_direct, strict=True)
        }
        total = seeded_sum({"energy": by_energy[owners, None], **seeds})
        (total + sum((slope * tangent).sum() for slope, tangent in zip(slopes, tangents, strict=True))).backward()


def plain(model):
    return tripet.load(model, precision="fp64", device="cpu")


def errors_of(found, exact):
    """Of the whole gradient, and of its worst tensor among those that are not zero but for rounding."""
    errors, sizes = np.array([[(found[name] - exact[name]).norm(), exact[name].norm()] for name in exact]).T
    counted = sizes > 1e-6 * sizes.max()
    return np.linalg.norm(errors) / np.linalg.norm(sizes), (errors[counted] / sizes[counted]).max()


@pytest.mark.parametrize("variant", [*VARIANTS, "with a QR"])
def test_the_fold_and_the_plain_backend_match_finite_differences(variant):
    model, frames = (
        (WITH_QR, [x.copy() for x in SMALL]) if variant == "with a QR" else (checkpoint_path(variant), SMALL)
    )
    for atoms in frames if variant == "with a QR" else ():
        atoms.numbers = [1, 8, 14][: len(atoms)]
    problem, random = Problem(plain(model), frames), torch.Generator().manual_seed(0)
    assert (variant != "with a QR") or problem.core.network.layers[0].blocks[0].wide_node.lift
    gradient = problem.gradient(move=2e-5)
    direction = {name: torch.randn(x.shape, generator=random, dtype=x.dtype) * (x != 0) for name, x in gradient.items()}
    direction = {name: x.abs() * gradient[name].sign() for name, x in direction.items()}

    def difference(step):
        ends = ({name: x + k * step * direction.get(name, 0) for name, x in problem.weights.items()} for k in (1, -1))
        return (problem.value(next(ends)) - problem.value(next(ends))) / (2 * step)

    slope = sum((gradient[name] * direction[name]).sum().item() for name in gradient)
    assert slope == pytest.approx((4 * difference(1e-6) - difference(2e-6)) / 3, rel=1e-7)


def assert_fused_gradient(model, frames, precision="fp16x3"):
    reference = Problem(plain(model), frames)
    found = Problem(load_fused(model, precision, folding=Folding(trainable=True)), frames).gradient()
    whole, worst = errors_of(found, reference.gradient(reference.double_backward))
    print(f"whole gradient {whole:.1e}, worst tensor {worst:.1e}")
    assert whole < 1e-3 and worst < 1e-2


def test_the_difference_is_double_backward():
    problem = Problem(plain(checkpoint_path("like_mad_1p5")), FRAMES[:2])
    assert set(problem.loss.direct) == {"forces", "stress"}
    assert max(errors_of(problem.gradient(move=2e-5), problem.gradient(problem.double_backward))) < 1e-6


@pytest.mark.kernels
@pytest.mark.parametrize("variant", ["like_mad_1p5", "legacy", "conditioning"])
def test_the_kernels_on_a_few_atoms(variant):
    assert_fused_gradient(checkpoint_path(variant), SMALL[:1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "file", [x for x in expected_files() if not x.stem.startswith(("pet-", "llpr-"))], ids=lambda x: x.stem
)
def test_the_kernels_on_every_architecture(file):
    path, _ = read_cases(file)
    elements = set(open_checkpoint(path).elements)
    assert_fused_gradient(path, [atoms for atoms in FRAMES if elements.issuperset(atoms.numbers)])


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "precision"), [("xs", "fp16x3"), ("xs", "tf32x3"), ("xs", "fp32"), ("s", "fp16x3")])
def test_the_kernels_on_trained_weights(shape, precision):
    frames = [*crystals(3), structure("water_24")]
    assert_fused_gradient("demo" if shape == "xs" else wide_demo(shape), frames, precision)
