"""Processes that parse, analyse and format beside a GPU.

`multiprocessing` would either fork a process that holds CUDA or import the user's `__main__` again. So one clean
supervisor imports ASE, but never torch, and forks the workers. It ends them when its input has a line, or closes
because its parent was killed.
"""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

_MOST = 16
_PROGRAM = "import tripet.runs.workers; tripet.runs.workers.supervise()"


class Pending(NamedTuple):
    is_done: Callable[[], bool]
    result: Callable[[], Any]


class _Pipes(NamedTuple):
    """One process's ends of the two pipes between a worker and this one."""

    incoming: Connection
    outgoing: Connection

    def close(self) -> None:
        self.incoming.close()
        self.outgoing.close()


def worker_count(device_type: str, seconds: float) -> int:
    """How many to start for `seconds` of host work. On a CPU the cores are busy already, and starting takes 0.5 s."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    return min(cores - 2, _MOST, int(4 * seconds)) if device_type == "cuda" and cores > 2 and seconds >= 1 else 0


class Workers:
    """With a count of zero, the work is done in this process."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._supervisor: subprocess.Popen | None
        self._supervisor, self._all_pipes = _start(count) if count else (None, [])
        self._idle: SimpleQueue[_Pipes] = SimpleQueue()
        for pipes in self._all_pipes:
            self._idle.put(pipes)
        self._threads = ThreadPoolExecutor(max(count, 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        """Any later work is done in this process."""
        self.count = 0
        if self._supervisor:
            self._supervisor.send_signal(signal.SIGUSR1)  # This ends a supervisor that is still importing.
            self._supervisor.communicate(b"\n")
            self._supervisor = None
        self._threads.shutdown(cancel_futures=True)
        for pipes in self._all_pipes:
            pipes.close()

    def submit(self, function: Callable, *arguments: Any) -> Pending:
        if not self.count:
            result = function(*arguments)
            return Pending(lambda: True, lambda: result)
        # The threads only move bytes, so that they never hold the interpreter while the device waits for it.
        future = self._threads.submit(self._exchange, pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL))
        return Pending(future.done, lambda: pickle.loads(future.result()))

    def map(self, function: Callable, items: Iterable[Any]) -> Iterator[Any]:
        """Yield the results in order, while the workers run a bounded number of items ahead."""
        ahead: deque[Pending] = deque()
        for item in items:
            ahead.append(self.submit(function, item))
            if len(ahead) > 2 * self.count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def _exchange(self, request: bytes) -> bytes:
        pipes = self._idle.get()
        try:
            pipes.outgoing.send_bytes(request)
            return pipes.incoming.recv_bytes()
        except (OSError, EOFError) as error:
            raise ChildProcessError("a worker process has died, perhaps for lack of memory") from error
        finally:
            self._idle.put(pipes)


def supervise() -> None:
    # A scheduler sends SIGTERM to every process, and the parent needs its workers to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.dup2(2, 1)  # Whatever a library prints must stay out of the command's output.
    import_module("tripet.runs.tasks")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    ends = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    all_pipes = list(map(_Pipes, ends[::2], ends[1::2]))
    workers = [
        multiprocessing.get_context("fork").Process(target=_serve, args=(pipes, all_pipes)) for pipes in all_pipes
    ]
    try:
        for worker, pipes in zip(workers, all_pipes, strict=True):
            worker.start()
            pipes.close()
        sys.stdin.readline()
    finally:
        for child in multiprocessing.active_children():
            child.kill()
    for worker in workers:
        worker.join()
    os._exit(0)


def _serve(pipes: _Pipes, all_pipes: list[_Pipes]) -> None:
    # A worker's death shows only if no other process holds its pipes open.
    for other in set(all_pipes) - {pipes}:
        other.close()
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.loads(pipes.incoming.recv_bytes())
            pipes.outgoing.send_bytes(pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL))


def _start(count: int) -> tuple[subprocess.Popen, list[_Pipes]]:
    ours, theirs = zip(*(_connect() for _ in range(count)), strict=True)
    descriptors = [end.fileno() for pipes in theirs for end in pipes]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    supervisor = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # This keeps Ctrl-C from reaching the workers.
    )
    for pipes in theirs:
        pipes.close()
    return supervisor, list(ours)


def _connect() -> tuple[_Pipes, _Pipes]:
    (requests, to_worker), (replies, to_parent) = multiprocessing.Pipe(duplex=False), multiprocessing.Pipe(duplex=False)
    if sys.platform == "linux":
        import fcntl

        # Each read waits for the interpreter's lock, so a large buffer saves time.
        with suppress(OSError):
            fcntl.fcntl(replies, fcntl.F_SETPIPE_SZ, 1 << 20)
    return _Pipes(replies, to_worker), _Pipes(requests, to_parent)
