"""Whole fused steps against the plain ops, whose gradient comes from autograd."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from fused import load_fused
from oracle import assert_same, checkpoint_path, structure

import tripet
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.engine.planning import Planner
from tripet.structures.packing import pack

pytestmark = pytest.mark.kernels

FRAMES = [structure("isolated_atom"), structure("skewed_triclinic")[:3]]


def assert_matches_plain(model, frames=FRAMES, precision="fp16x3", **options):
    fused = load_fused(model, precision, **options)
    for result, expected in zip(
        fused.evaluate(frames), tripet.load(model, precision="fp64", **options).evaluate(frames), strict=True
    ):
        assert_same(result, expected, 1e-5 * max(1, np.abs(expected.forces).max()))
        if expected.uncertainties is not None:
            np.testing.assert_allclose(result.uncertainties, expected.uncertainties, rtol=1e-4)
    return fused


@pytest.mark.parametrize("variant", ["grid", "legacy", "postln_wide_node", "preln_narrow_node", "attention2"])
def test_architectures(variant):
    assert_matches_plain(checkpoint_path(variant))


def test_zbl():
    assert_matches_plain(checkpoint_path("zbl"), [structure("close_dimer"), structure("dimer")])


def test_charge_and_spin():
    charged = structure("dimer")
    charged.info.update(charge=-1, spin=2)
    assert_matches_plain(checkpoint_path("conditioning"), [structure("dimer"), charged])


def test_direct_heads_and_uncertainty():
    assert_matches_plain(checkpoint_path("like_mad_1p5"), FRAMES[1:], non_conservative="forces", uncertainty=True)


@pytest.mark.parametrize(
    ("head_width", "precision"), [(48, "fp16x3"), (80, "fp16x3"), (16, "tf32x3"), (16, "bf16x9"), (16, "fp32")]
)
def test_head_widths_and_precisions_with_more_neighbours_than_a_tile(head_width, precision):
    width = {"d_pet": head_width, "d_node": head_width, "d_head": 8, "d_feedforward": 8, "num_heads": 1}
    hypers = replace(SHAPES["xs"], **width, num_gnn_layers=1, num_neighbors_adaptive=None, cutoff=6.2)
    crystal = structure("fcc_primitive").repeat((2, 1, 1))
    crystal.rattle(0.1, seed=0)
    assert_matches_plain(seeded_checkpoint(hypers), [crystal], precision)


@pytest.mark.parametrize("variant", ["solver", "legacy"])
def test_in_parts(variant, monkeypatch):
    def room_for_half(planner, *sizes):
        (footprint,), edges = planner._footprints.values(), 24
        return footprint.between_stages.of(4, edges) + footprint.stage.of(4, edges) * 2 // 3

    monkeypatch.setattr("tripet.engine.planning._SMALLEST_PART_ATOMS", 1)
    monkeypatch.setattr(Planner, "available_bytes", room_for_half)
    # The structure of the check on first use would not fit in that room.
    monkeypatch.setattr(tripet.Potential, "_first_use_check", lambda _: None)
    assert assert_matches_plain(checkpoint_path(variant)).statistics["parts"] >= 2


def test_tensors_of_any_type_and_layout_give_the_same_bits():
    potential, frames = load_fused(checkpoint_path("conditioning")), [structure("dimer"), bulk("C", a=6.0), Atoms()]
    for atoms in frames:
        atoms.positions, atoms.cell = (
            atoms.positions.astype("float32"),
            (atoms.cell + np.diag([0, 1, 2])).astype("float32"),
        )
        atoms.info["charge"] = 1
    system, results = pack(frames, potential.device), potential.evaluate(frames)
    tensors = potential.evaluate_tensors(
        system.positions.T.float().contiguous().T.requires_grad_(),
        system.numbers.to(torch.uint8),
        system.cells.mT.contiguous().mT,
        system.periodic.cpu(),
        system.starts.diff(),
        charges=system.starts.new_ones(1, dtype=torch.int64).expand(3),
    )
    assert tensors.energy.tolist() == [result.energy for result in results] and tensors.stress[1].any()
    np.testing.assert_array_equal(tensors.forces.cpu(), np.concatenate([result.forces for result in results]))
