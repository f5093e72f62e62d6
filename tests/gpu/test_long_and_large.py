from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from ase.build import bulk
from oracle import assert_same

import tripet
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.errors import OutOfMemoryError
from tripet.files.reading.structures import read_structure

pytestmark = pytest.mark.gpu


def test_more_values_than_int32():
    cell = bulk("Si", cubic=True)
    cell.rattle(0.05, seed=0)
    # 1.7 million edges with 2,048 hidden gradients each, in about 40 GiB.
    potential = tripet.load(seeded_checkpoint(replace(SHAPES["s"], d_pet=128, d_feedforward=1024, num_gnn_layers=1)))
    small, large = potential.evaluate([cell, cell.repeat(21)])
    np.testing.assert_allclose(large.forces, np.tile(small.forces, (21**3, 1)), atol=1e-5)

    a, b = torch.randn(2**21 + 64, 64, device="cuda"), torch.randn(64, 1024, device="cuda")
    torch.testing.assert_close(tripet.matmul(a, b, "fp16x3")[-64:], a[-64:] @ b, atol=1e-4, rtol=0)


def test_replayed_steps_have_the_bits_of_a_fresh_potential():
    atoms, potential = read_structure("water192").repeat((2, 2, 1)), tripet.load("demo")
    for step in range(12):
        atoms.rattle(0.02, seed=step)
        atoms.set_cell(atoms.cell * 0.97, scale_atoms=True)
        (result,) = potential.evaluate([atoms])
        assert_same(result, tripet.load(potential.checkpoint).evaluate([atoms])[0], 0)
    assert potential.statistics["captures"] >= 1


def test_a_changing_edge_count_neither_recompiles_nor_leaks(monkeypatch):
    import triton

    start, potential = read_structure("water192"), tripet.load("demo")
    velocities = np.random.default_rng(0).normal(0, 0.2, start.positions.shape)

    def run(steps):
        for step in range(steps):
            atoms = start.copy()
            atoms.positions += np.sin(step / 30) * velocities
            atoms.set_cell(start.cell * (1 + 0.03 * np.sin(step / 70)), scale_atoms=True)
            potential.evaluate([atoms])
        return torch.cuda.memory_reserved(), psutil.Process().memory_info().rss, potential.statistics["captures"]

    device, host, captures = run(1000)
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda *kernel: pytest.fail("a kernel was compiled"))
    later = run(9000)
    assert later[0] <= device + 2**22 and later[1] <= host + 2**24 and later[2] == captures


def test_a_budget_is_kept_and_running_out_is_survived():
    # A process's first product makes cuBLAS's workspace, which is no part of a budget.
    torch.mm(*torch.ones(2, 8, 8, device="cuda", dtype=torch.float64))
    atoms, before = read_structure("water192"), torch.cuda.memory_allocated()
    potential = tripet.load("demo", memory_budget=1)
    torch.cuda.reset_peak_memory_stats()
    small, large = potential.evaluate([atoms, atoms.repeat(4)])
    assert potential.statistics["parts"] > 1 and torch.cuda.max_memory_allocated() - before <= 2**30
    np.testing.assert_allclose(large.forces, np.tile(small.forces, (64, 1)), atol=2e-5)
    with pytest.raises(OutOfMemoryError, match="out of memory"):
        potential.evaluate([atoms.repeat(7)])
    assert_same(potential.evaluate([atoms])[0], small, 0)
