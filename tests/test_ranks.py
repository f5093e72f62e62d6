"""One system split over ranks. Run as a script under torchrun, this file is each rank's side of the tests."""

import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from ase import Atoms
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same, checkpoint_path, structure
from strategies import structures

import tripet
from tripet.errors import InputError, StructureError
from tripet.structures.search import find_candidates


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


def test_ranks_match_one_process():
    outcome = torchrun(3, "match_one_process")
    assert outcome.returncode == 0 and outcome.stdout.count("matched") == 3, outcome.stderr


@pytest.mark.kernels
def test_ranks_match_one_process_in_the_kernels():
    outcome = torchrun(2, "match_in_the_kernels")
    assert outcome.returncode == 0 and outcome.stdout.count("matched") == 2, outcome.stderr


@given(structures(most_atoms=12, sides=(3.0, 25.0)), st.integers(0, 12), st.integers(0, 4))
def test_a_search_for_some_atoms_finds_their_part_of_the_whole_list(atoms, first, count):
    lattice, own = atoms.cell.array * atoms.pbc[:, None], range(len(atoms))[first : first + count]
    whole, part = (find_candidates(atoms.positions, lattice, 5.0, centres) for centres in (None, own))
    is_own = np.isin(range(len(atoms)), own)
    np.testing.assert_array_equal(part.counts, whole.counts * is_own)
    np.testing.assert_array_equal(part.neighbors, whole.neighbors[is_own.repeat(whole.counts)])
    np.testing.assert_array_equal(part.shifts, whole.shifts[is_own.repeat(whole.counts)])


def test_a_rank_that_dies_ends_the_run():
    outcome = torchrun(2, "lose_a_rank")
    assert outcome.returncode != 0 and "finished" not in outcome.stdout


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_pass_the_gate():
    outcome = torchrun(2, "pass_the_gate")
    print(outcome.stdout)
    assert outcome.returncode == 0 and outcome.stdout.count("passed") == 2, outcome.stderr


def shuffled(atoms):
    return atoms[np.random.default_rng(0).permutation(len(atoms))]


def assert_all_same(shared, alone, frames, tolerance):
    for result, expected in zip(shared.evaluate(frames), alone.evaluate(frames), strict=True):
        assert_same(result, expected, tolerance)
        for name in ("stresses", "uncertainties", "uncertainty", "features"):
            if getattr(expected, name) is not None:
                np.testing.assert_allclose(getattr(result, name), getattr(expected, name), rtol=0, atol=tolerance)


def assert_no_memory_of(earlier, atoms, load):
    used = load()
    used.evaluate([earlier])
    assert_same(*used.evaluate([atoms]), *load().evaluate([atoms]), 0)


def match_one_process():
    water = shuffled(structure("water_24").repeat((2, 1, 1)))
    # A lone atom and a dimer leave ranks without atoms; the far atom leaves one without edges.
    frames = [water, *map(structure, ["cluster_and_far_atom", "close_dimer", "fcc_primitive", "slab_ttf"]), Atoms("H")]
    for variant, options in [
        ("zbl", {}),
        ("legacy", {"memory_budget": 0.02}),
        ("grid", {"memory_budget": 0.02}),
        ("like_mad_1p5", {"uncertainty": True, "features": True, "non_conservative": "stress"}),
    ]:
        load = partial(tripet.load, checkpoint_path(variant), precision="fp64", device="cpu", **options)
        shared, alone = load(distributed=True), load()
        for batch in [*([atoms] for atoms in frames), frames]:
            assert_all_same(shared, alone, batch, 1e-10)
    nudged = water.copy()
    nudged.rattle(0.05, seed=0)
    assert_no_memory_of(nudged, water, partial(load, distributed=True))
    divide_by_space(load(distributed=True), alone)
    refuse_together(shared, water)
    print("matched")


def divide_by_space(shared, alone):
    bar, sent = structure("water_24").repeat((1, 9, 1)), []
    for atoms in (bar, shuffled(bar)):
        assert_all_same(shared, alone, [atoms], 1e-10)
        sent.append(shared.statistics["bytes_exchanged"])
    assert sent[0] == sent[1] > 0
    assert shared._engine._neighbors.nbytes < 0.35 * alone._engine._neighbors.nbytes


def refuse_together(shared, water):
    gas = Atoms("H6", [[30.0 * k, 0, 0] for k in range(1, 7)])
    with patch("tripet.structures.search.MAX_NEIGHBORS", 1), pytest.raises(StructureError, match="density"):
        shared.evaluate([gas + Atoms("H3", np.eye(3))])  # Only one rank meets the crowd.
    with pytest.raises(StructureError, match="atoms 0 and 6 are at the same point"):
        shared.evaluate([gas + gas[:1]])
    with pytest.raises(StructureError, match="atom 6"):
        shared.evaluate([gas + Atoms("H", [[np.nan, 0, 0]])])
    water.positions[0] += int(os.environ["RANK"])
    with pytest.raises(InputError, match="different structures"):
        shared.evaluate([water])


def match_in_the_kernels():
    import triton.language as tl
    from fused import DEVICE, load_fused

    def both(variant):
        path = checkpoint_path(variant)
        return load_fused(path, distributed=True, device=DEVICE), tripet.load(path, precision="fp64", device="cpu")

    wire = Atoms("CHO", [[0, 0, 0], [2.4, 0.5, 0], [1.1, -0.3, 0.8]], cell=[2.6, 0, 0], pbc=[True, False, False])
    assert_all_same(*both("zbl"), [structure("close_dimer")], 1e-3)
    # The search in bins, with a list that must grow. A GPU has these limits compiled in.
    in_bins = {"FEW_ATOMS": tl.constexpr(0), "_FEW_CHECKS": tl.constexpr(0)}
    with (
        patch.multiple("tripet.backends.kernels.geometry.search", **in_bins) if DEVICE.type == "cpu" else nullcontext(),
        patch("tripet.backends.kernels.geometry.neighbor_list._DIAMOND", 1),
    ):
        shared, alone = both("grid")
        assert_all_same(shared, alone, [wire], 1e-5)
    ((_, slot),) = shared._engine.replayer._classes.values()
    assert slot.neighbors._listed.room > 16 and len(slot.neighbors._listed.neighbors) == 8 * slot.neighbors._listed.room
    print("matched")


def lose_a_rank():
    shared = tripet.load(checkpoint_path("solver"), device="cpu", distributed=True)
    shared.evaluate([structure("water_24")])
    if os.environ["RANK"] == "1":
        os._exit(0)  # A clean exit code, so that it is the engine that must notice, and not torchrun.
    shared.evaluate([structure("water_24")])
    print("finished")


def pass_the_gate():
    from gate import assert_gate, workload

    assert_gate("demo, two ranks on one GPU", "demo", workload("water192"), distributed=True, device="cuda:0")
    # Large enough for the search in bins, and for a list that must grow.
    water, load = shuffled(workload("water192")[0].repeat((2, 2, 3))), partial(tripet.load, "demo", device="cuda:0")
    shared, alone = load(distributed=True), load()
    for batch in ([water], [Atoms("H")], [water[:5], water]):
        assert_all_same(shared, alone, batch, 1e-3)
    nudged = water.copy()
    nudged.rattle(1e-6, seed=0)
    assert_no_memory_of(nudged, water, partial(load, distributed=True))
    print("passed")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
