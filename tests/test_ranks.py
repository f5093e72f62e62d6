"""One system split over ranks. Run as a script under torchrun, this file is each rank's side of the tests."""

import os
import subprocess
import sys

import numpy as np
import pytest
from ase import Atoms
from oracle import assert_same, checkpoint_path, structure

import tripet
from tripet.errors import InputError


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_match_one_process(ranks):
    outcome = torchrun(ranks, "match_one_process")
    assert outcome.returncode == 0 and outcome.stdout.count("matched") == ranks, outcome.stderr


def test_a_rank_that_dies_ends_the_run():
    outcome = torchrun(2, "lose_a_rank")
    assert outcome.returncode != 0 and "finished" not in outcome.stdout


@pytest.mark.gpu
def test_ranks_that_share_a_gpu_pass_the_gate():
    outcome = torchrun(2, "pass_the_gate")
    print(outcome.stdout)
    assert outcome.returncode == 0 and outcome.stdout.count("passed") == 2, outcome.stderr


def match_one_process():
    water = structure("water_24").repeat((2, 1, 1))
    # A lone atom and a dimer leave ranks without atoms; the far atom leaves one without edges.
    frames = [water, structure("cluster_and_far_atom"), structure("dimer"), Atoms("H"), structure("fcc_primitive")]
    for variant, options in [
        ("zbl", {}),
        ("legacy", {}),
        ("like_mad_1p5", {"uncertainty": True, "non_conservative": "stress"}),
    ]:
        settings = {"precision": "fp64", "device": "cpu"} | options
        alone = tripet.load(checkpoint_path(variant), **settings)
        for budget in (None, 0.02):
            shared = tripet.load(checkpoint_path(variant), distributed=True, memory_budget=budget, **settings)
            for atoms in frames:
                (result,), (expected,) = shared.evaluate([atoms]), alone.evaluate([atoms])
                assert_same(result, expected, 1e-10)
                if options:
                    np.testing.assert_allclose(result.uncertainties, expected.uncertainties, atol=1e-10)
    water.positions[0] += int(os.environ["RANK"])
    with pytest.raises(InputError, match="different structures"):
        shared.evaluate([water])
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
    print("passed")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
