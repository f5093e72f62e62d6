import signal
import socket
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tripet.runs.driver import assign_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
MD = "md crystal.xyz --ensemble npt --temperature 300 --interval 2"
ENDLESS = ["relax mixture.xyz --fmax 1e-30 --steps 1000000", f"{MD} --steps 1000000"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def spawn_ranks(spawn):
    """With the variables that torchrun sets. Rank R writes its errors to the file errors.R."""

    def start(command, size):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        places = [shared | {"WORLD_SIZE": str(size), "RANK": str(rank)} for rank in range(size)]
        prelude = "import os\nos.environ.update({})\nsys.stderr = open('errors.' + os.environ['RANK'], 'w', 1)"
        return [spawn(command, prelude.format(place)) for place in places]

    return start


def exit_codes(processes):
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def assert_same_frames():
    for shared, alone in zip(ase.io.read("out.xyz", ":"), ase.io.read("alone.xyz", ":"), strict=True):
        assert shared.info.pop("source_file", None) == alone.info.pop("source_file", None)
        assert shared.info == pytest.approx(alone.info, rel=1e-10, abs=1e-10)
        np.testing.assert_allclose(shared.positions, alone.positions, rtol=0, atol=1e-10)
        for name, value in alone.calc.results.items():
            np.testing.assert_allclose(shared.calc.results[name], value, rtol=0, atol=1e-10)


@given(st.lists(st.integers(1, 100), max_size=30), st.integers(1, 5))
def test_shares_are_complete_and_balanced(sizes, ranks):
    sizes, loads = np.array(sizes, dtype=int), [0] * ranks
    shares = assign_ranks(sizes, loads)
    assert sorted(np.concatenate(shares)) == list(range(len(sizes)))
    assert loads == [sizes[share].sum() for share in shares]
    assert all(load - min(loads) <= sizes[share].min() for load, share in zip(loads, shares, strict=True) if load)


@pytest.mark.parametrize(
    ("command", "size", "code"),
    [
        ("eval mixture.xyz", 3, 0),
        ("eval crystal.xyz", 2, 0),
        ("relax mixture.xyz --steps 12", 2, 1),
        (f"{MD} --steps 5", 2, 0),
    ],
)
def test_ranks_write_what_one_process_does(cli, spawn_ranks, mixture, crystal, command, size, code):
    cli(f"{command} -o alone.xyz", code)
    assert exit_codes(spawn_ranks(f"{command} -o out.xyz", size)) == [code] + [0] * (size - 1)
    assert_same_frames()


def test_under_torchrun(cli, mixture, monkeypatch):
    cli("eval mixture.xyz -o alone.xyz")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    command = [sys.executable, *torchrun.split(), "-m", "tripet", *cli.words("eval mixture.xyz -o out.xyz")]
    assert subprocess.check_output(command, text=True, timeout=120).count("computed 10 of 10") == 1
    assert_same_frames()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("command", ENDLESS)
def test_a_rank_that_dies_ends_the_other(spawn_ranks, wait_for, mixture, crystal, command, victim):
    processes = spawn_ranks(f"{command} -o out.xyz --save-every 0", 2)
    wait_for(Path("out.xyz.restart").exists)
    processes[victim].kill()
    assert exit_codes(processes)[1 - victim] > 0
    assert Path(f"errors.{1 - victim}").read_text()


@pytest.mark.parametrize("command", ENDLESS)
def test_a_signal_to_one_rank_stops_them_all(spawn_ranks, wait_for, mixture, crystal, command):
    processes = spawn_ranks(f"{command} -o out.xyz --save-every 0", 2)
    wait_for(Path("out.xyz.restart").exists)
    processes[1].terminate()
    assert exit_codes(processes) == [128 + signal.SIGTERM, 0]
    assert "--resume" in Path("errors.0").read_text()


def test_ranks_resume_what_one_process_began(cli, spawn_ranks, crystal):
    cli(f"{MD} --steps 6 -o alone.xyz")
    cli(f"{MD} --steps 3 -o out.xyz")
    assert exit_codes(spawn_ranks(f"{MD} --steps 6 -o out.xyz --resume", 2)) == [0, 0]
    assert_same_frames()
