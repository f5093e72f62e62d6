"""Processes that parse, analyse and format beside a GPU.

`multiprocessing` would either fork a process that holds CUDA or import the user's `__main__` again. These start clean,
never import torch, and end when their input closes, so also when their parent is killed.
"""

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
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

_MOST = 16
_PROGRAM = "import tripet.runs.workers; tripet.runs.workers.serve()"


class Pending(NamedTuple):
    is_done: Callable[[], bool]
    result: Callable[[], Any]


def worker_count(device_type: str, seconds: float) -> int:
    """For host work that would take about this long. A CPU's cores are busy already, and starting takes 0.5 s."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 2, _MOST, int(4 * seconds)) if device_type == "cuda" and cores > 2 and seconds >= 1 else 0


class Workers:
    """With a count of zero, the work is done in this process."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._processes = [_start() for _ in range(count)]
        self._idle: SimpleQueue[subprocess.Popen] = SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(max(count, 1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError), process:
                pass

    def submit(self, function: Callable, *arguments: Any) -> Pending:
        if not self.count:
            result = function(*arguments)
            return Pending(lambda: True, lambda: result)
        # The threads only move bytes, so that they never hold the interpreter while the device waits for it.
        future = self._threads.submit(self._exchange, pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL))
        return Pending(future.done, lambda: pickle.loads(future.result()))

    def map(self, function: Callable, items: Iterable[Any]) -> Iterator[Any]:
        """In order, and a bounded number ahead."""
        ahead: deque[Pending] = deque()
        for item in items:
            ahead.append(self.submit(function, item))
            if len(ahead) > 2 * self.count:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def _exchange(self, request: bytes) -> bytes:
        process: Any = self._idle.get()
        try:
            _send(request, process.stdin)
            return _receive(process.stdout)
        except (OSError, EOFError) as error:
            raise ChildProcessError("a worker process has died, perhaps for lack of memory") from error
        finally:
            self._idle.put(process)


def serve() -> None:
    # A scheduler sends SIGTERM to every process, and the parent needs its workers to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Whatever a library prints must stay out of the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import_module("tripet.runs.tasks")  # Now, while the parent is still loading its model.
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.loads(_receive(sys.stdin.buffer))
            _send(pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL), replies)
    os._exit(0)


def _start() -> subprocess.Popen:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    process: Any = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | threads | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Out of reach of Ctrl-C.
    )
    if sys.platform == "linux":
        import fcntl

        # Each read waits for the interpreter's lock, so a reply should take few.
        with suppress(OSError):
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 1 << 20)
    return process


def _send(message: bytes, pipe: Any) -> None:
    pipe.write(len(message).to_bytes(8) + message)
    pipe.flush()


def _receive(pipe: Any) -> bytes:
    size = int.from_bytes(pipe.read(8))
    if not size or len(message := pipe.read(size)) < size:
        raise EOFError
    return message
