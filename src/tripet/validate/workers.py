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
def workers(jobs: int) -> Iterator[list[ProcessPoolExecutor]]:
    """An executor for each process, so that a calculator's tasks can all go to the one that has loaded it."""
    # CUDA does not survive a fork.
    context = multiprocessing.get_context("spawn")
    lifeline, held_end = context.Pipe(duplex=False)
    threads = max(1, torch.get_num_threads() // max(1, jobs))
    pool = [ProcessPoolExecutor(1, context, _start_worker, (lifeline, threads)) for _ in range(jobs)]
    try:
        yield pool
    finally:
        held_end.close()
        for executor in pool:
            executor.shutdown(cancel_futures=True)
        lifeline.close()


def _start_worker(lifeline: Connection, threads: int) -> None:
    def leave_with_parent() -> None:
        lifeline.poll(None)  # Returns when the parent closes its end, or dies.
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(threads)
    threading.Thread(target=leave_with_parent, daemon=True).start()
