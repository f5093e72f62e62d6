"""Capture CUDA graphs safely, into one pool of memory."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

_capturing = threading.Lock()
_retired: list[torch.cuda.CUDAGraph] = []
"""Graphs that lost their owner during a capture. Destroying one then would ruin the capture."""


@dataclass(eq=False)
class _Memory:
    """A pool of device memory that several graphs share. It lives as long as they do."""

    device: torch.device
    handle: Any = field(default_factory=torch.cuda.graph_pool_handle)
    nbytes: int = 0
    """Roughly the bytes that the largest of the graphs needs."""


_memories: weakref.WeakSet[_Memory] = weakref.WeakSet()


def held_by_graphs(device: torch.device) -> int:
    """The bytes that CUDA graphs hold. torch counts them as cached between steps, but nothing else can use them."""
    return sum(memory.nbytes for memory in _memories if memory.device == device)


class Graph:
    def __init__(self, graph: torch.cuda.CUDAGraph, memory: _Memory) -> None:
        # The finalizer alone holds the graph, so it decides when the graph is destroyed.
        self._graph, self._memory = weakref.proxy(graph), memory
        weakref.finalize(self, _retire, graph).atexit = False

    def replay(self) -> None:
        self._graph.replay()


class GraphPool:
    """Captures graphs that share their memory, so they must run one after another, and leave no results in it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._memory: Callable[[], _Memory | None] = lambda: None

    @property
    def held_bytes(self) -> int:
        return memory.nbytes if (memory := self._memory()) else 0

    def start_afresh(self) -> None:
        """Later graphs take new memory. The old is freed with the last graph that uses it."""
        self._memory = lambda: None

    def capture(self, work: Callable[[], object], need: int) -> Graph:
        """Capture `work`, which takes `need` bytes. If that fails, the error is raised and torch is left as it was."""
        with _undisturbed(), self.on_stream():
            if (memory := self._memory()) is None:
                # torch cannot revive a pool whose graphs are all gone, nor free its memory during a capture.
                torch.cuda.empty_cache()
                memory = _Memory(self._device)
            graph = torch.cuda.CUDAGraph()
            # The mode is relaxed, because kernels are loaded, and libraries started, at their first use.
            graph.capture_begin(memory.handle, capture_error_mode="relaxed")
            try:
                work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph, memory)
                raise
        self._memory, memory.nbytes = weakref.ref(memory), max(memory.nbytes, need)
        _memories.add(memory)
        return Graph(graph, memory)

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        caller = torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            caller.wait_stream(self._stream)

    def _abandon(self, graph: torch.cuda.CUDAGraph, memory: _Memory) -> None:
        """A capture that ends badly leaves torch's allocator and its random numbers in their capturing states."""
        if torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, memory.handle)
            torch._C._cuda_releasePool(self._device.index, memory.handle)
        self.start_afresh()
        sound = torch.cuda.CUDAGraph()
        sound.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=self._device)
        sound.capture_end()


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Pause garbage collection during a capture, since any garbage may hold a graph, be it ours or the user's."""
    with _capturing:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            _retired.clear()
            if collects:
                gc.enable()


def _retire(graph: torch.cuda.CUDAGraph) -> None:
    if _capturing.locked() or torch.cuda.is_current_stream_capturing():
        _retired.append(graph)
