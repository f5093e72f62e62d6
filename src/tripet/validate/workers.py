"""Processes that work side by side, and never outlive the validation that started them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection

import torch


@contextmanager
def worker_pool(jobs: int) -> Iterator[ProcessPoolExecutor]:
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn")
    lifeline, held_end = context.Pipe(duplex=False)
    threads = max(1, torch.get_num_threads() // jobs)
    with lifeline, ProcessPoolExecutor(jobs, context, _start_worker, (lifeline, threads)) as pool, held_end:
        yield pool
        pool.shutdown()


def _start_worker(lifeline: Connection, threads: int) -> None:
    def leave_with_parent() -> None:
        lifeline.poll(None)  # Returns when the parent closes its end, or dies.
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(threads)
    threading.Thread(target=leave_with_parent, daemon=True).start()
