"""Machines with limits, other cards or other builds of torch. Run as a script, this file is a test's fresh process."""

import os
import resource
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from oracle import assert_same, checkpoint_path, structure

import tripet
from tripet.backends.cpu import affine
from tripet.engine.ranks import join_ranks
from tripet.errors import InputError, OutOfMemoryError
from tripet.numerics import selection

MIB = 2**20

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def run_alone(function, **environment):
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, __file__, function.__name__]
    outcome = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
    assert outcome.returncode == 0, outcome.stderr


@linux
def test_steps_are_planned_within_ulimit():
    run_alone(step_within_ulimit)


def step_within_ulimit():
    potential, water = tripet.load("demo"), structure("water_24").repeat((4, 4, 2))
    potential.evaluate([structure("water_24")])
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 250 * MIB, hard))
    # The second finds the first's memory freed, but still counted against the limit.
    first, second = (potential.evaluate([water])[0] for _ in range(2))
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    for result in (first, second):
        assert result.energy == pytest.approx(32 * potential.evaluate([structure("water_24")])[0].energy, abs=1e-2)


@linux
def test_a_users_trim_threshold_still_reuses_memory():
    run_alone(count_fresh_pages, MALLOC_TRIM_THRESHOLD_=str(2048 * MIB))


def count_fresh_pages():
    potential, water, faults = tripet.load("demo"), structure("water_24").repeat(2), []
    for _ in range(5):
        potential.evaluate([water])
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    assert np.diff(faults).min() < 2000, faults


def cgroup_v1(limit, usage, cache):
    stat = f"total_inactive_file {cache}\ntotal_active_file 0\n"
    return {"memory.limit_in_bytes": limit or 2**63 - 4096, "memory.usage_in_bytes": usage, "memory.stat": stat}


def cgroup_v2(limit, usage, cache):
    stat = f"inactive_file 0\nactive_file {cache}\n"
    return {"memory.max": limit or "max", "memory.high": "max", "memory.current": usage, "memory.stat": stat}


@linux
@pytest.mark.parametrize(
    ("files", "membership", "root", "kind", "limited"),
    [
        (cgroup_v1, "4:memory:/job/task\n3:cpu:/\n0::/", "/", "cgroup cgroup rw,memory", "job"),
        (cgroup_v1, "4:memory:/docker/1f/job/task", "/docker/1f", "cgroup cgroup rw,memory", ""),
        (cgroup_v2, "0::/job/task", "/", "cgroup2 cgroup2 rw", "job"),
        (cgroup_v2, "0::/", "/", "cgroup2 cgroup2 rw", ""),
    ],
    ids=["slurm-v1", "docker-v1", "slurm-v2", "docker-v2"],
)
def test_steps_are_planned_within_a_cgroup(files, membership, root, kind, limited, tmp_path, monkeypatch):
    def set_usage(usage, cache):
        for level in ("", "job", "job/task"):
            (tmp_path / "groups" / level).mkdir(exist_ok=True)
            for name, value in files(512 * MIB * (level == limited), usage, cache).items():
                (tmp_path / "groups" / level / name).write_text(f"{value}".strip() + "\n")

    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(f"40 36 0:36 {root} {tmp_path / 'groups'} rw shared:9 - {kind}\n")
    monkeypatch.setattr("tripet.host_memory._PROCESS", tmp_path)
    monkeypatch.setattr("tripet.host_memory._kept_by_malloc", lambda: 0)
    set_usage(512 * MIB, cache=400 * MIB)
    potential, water = tripet.load(checkpoint_path("solver"), device="cpu"), structure("water_24").repeat(3)
    potential.evaluate([water])
    assert potential.statistics["parts"] == 1
    set_usage(496 * MIB, cache=0)
    potential.evaluate([water])
    assert potential.statistics["parts"] > 1


def no_kernel_fits():
    raise RuntimeError("could not create a primitive")


@pytest.mark.parametrize("fail", [lambda: torch.empty(2**58), lambda: np.empty(2**58), no_kernel_fits])
def test_the_hosts_refusal_is_an_out_of_memory_error(fail):
    potential, water = tripet.load(checkpoint_path("solver"), device="cpu"), structure("water_24")
    (before,) = potential.evaluate([water])
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OutOfMemoryError, match="24 atoms need"):
        patch.setattr(torch, "cat", lambda *arguments, **options: fail())
        potential.evaluate([water])
    assert_same(potential.evaluate([water])[0], before, 0)


def test_an_amd_card_takes_plain_torch(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 4))
    monkeypatch.setattr(selection, "capability_of", selection.capability_of.__wrapped__)
    card = torch.device("cuda", 0)
    assert not selection.supports_kernels(card)
    assert selection.select_arithmetic("auto", None, card).precision.name == "fp32"
    with pytest.raises(InputError, match="NVIDIA"):
        selection.select_arithmetic("fp16x3", None, card)


def pretend_cards(monkeypatch, visible, first_bus=0):
    """This process is the second rank of its machine, and sees `visible` cards on consecutive buses."""

    def properties(device):
        return SimpleNamespace(pci_domain_id=0, pci_bus_id=first_bus + device.index, pci_device_id=0)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")


FIRST_RANKS_CARD = f"{socket.gethostname()} 0:0:0"


@pytest.mark.parametrize(
    ("device", "visible", "first_bus", "backend"),
    [
        ("cuda", 2, 0, "nccl"),
        pytest.param("cuda", 1, 1, "nccl", id="one GPU a task"),
        ("cuda", 1, 0, "gloo"),
        ("cuda:0", 2, 0, "gloo"),
        ("cpu", 2, 0, "gloo"),
    ],
)
def test_ranks_use_nccl_unless_they_share_a_card(device, visible, first_bus, backend, monkeypatch):
    pretend_cards(monkeypatch, visible, first_bus)
    store = dist.HashStore()
    store.set("tripet/card/0", FIRST_RANKS_CARD)
    with (
        patch.object(dist, "init_process_group", side_effect=InterruptedError) as start,
        pytest.raises(InterruptedError),
    ):
        join_ranks(device, (store, 1, 2))
    start.assert_called_once_with(backend, store=store, rank=1, world_size=2)


@pytest.mark.parametrize(
    ("backends", "device", "cards", "wire"),
    [
        ("cuda:nccl", "cuda", 2, "cuda:1"),
        ("cuda:nccl", "cpu", 2, "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda", 2, "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda:1", 2, "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cuda", 1, "cpu"),
        ("cpu:gloo,cuda:nccl", "cpu", 2, "cpu"),
        ("cpu:gloo,cuda:gloo", "cuda", 2, "cpu"),
    ],
)
def test_ranks_send_from_where_the_users_group_can(backends, device, cards, wire, monkeypatch):
    def gather(names, own):
        names[:] = FIRST_RANKS_CARD, own

    pretend_cards(monkeypatch, cards)
    answers = {"is_initialized": True, "get_backend_config": backends, "get_rank": 1, "get_world_size": 2}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    monkeypatch.setattr(dist, "all_gather_object", gather)
    assert join_ranks(device).wire == torch.device(wire)


@pytest.mark.parametrize("backend", [None, pytest.param("cpu:gloo,cuda:nccl", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_users_own_process_group_is_used(backend, device, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    model, water = checkpoint_path("solver"), structure("water_24")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        (result,) = tripet.load(model, device=device, precision="fp64", distributed=True).evaluate([water])
    finally:
        dist.destroy_process_group()
    assert_same(result, tripet.load(model, device=device, precision="fp64").evaluate([water])[0], 1e-10)


@pytest.mark.parametrize("stand_in", [None, lambda x, weight: x, lambda x, *rest: x.clone()])
def test_a_torch_without_working_onednn_operations_takes_plain_products(stand_in, monkeypatch):
    model, water = checkpoint_path("solver"), structure("water_24")
    (expected,) = tripet.load(model, device="cpu", precision="fp64").evaluate([water])
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", stand_in and SimpleNamespace(default=stand_in), raising=False
    )
    monkeypatch.setattr(affine, "_LARGEST_UNPACKED", {})
    monkeypatch.setattr(affine, "packs_weights", affine.packs_weights.__wrapped__)
    assert_same(tripet.load(model, device="cpu", precision="fp32").evaluate([water])[0], expected, 1e-3)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
