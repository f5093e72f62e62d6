"""Repeat a step of motion together with its force call, on a GPU as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tripet.engine.engine import Engine, outputs_for
from tripet.engine.heads import Request
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.system import Outputs, System

if TYPE_CHECKING:
    from tripet.engine.replay import Replay

Step = Callable[[Callable[[], Outputs]], object]
"""It calls its argument once, for the outputs of the system as it then is, and changes tensors in place.

To be captured, it must not read the device, make tensors from host data, or keep any state outside its tensors.
"""

_EDGE_HEADROOM = 1.1
"""After an overflow. A loop whose edges have grown once is likely to grow further."""


class Loop:
    """Calls `step` from Python."""

    def __init__(self, step: Step, compute: Callable[[], Outputs]) -> None:
        self._step, self._compute = step, compute

    def start(self, count: int) -> None:
        """Begin `count` steps. Nothing may touch their tensors until `wait` returns."""
        for _ in range(count):
            self._step(self._compute)

    def wait(self) -> None:
        """They are done already."""

    def run(self, count: int) -> None:
        self.start(count)
        self.wait()


class ReplayedLoop(Loop):
    """`start` only queues the steps. If one of them overflows, `wait` goes back, makes room and takes them again.

    Overflows come in bursts, at the start or while a cell shrinks. So the steps go in stretches, which begin at one
    step and double while all is well.
    """

    def __init__(
        self,
        step: Step,
        compute: Callable[[], Outputs],
        engine: Engine,
        system: System,
        state: Sequence[Tensor],
        request: Request,
    ) -> None:
        super().__init__(step, compute)
        assert engine.replayer
        self._engine, self._replayer, self._request = engine, engine.replayer, request
        self._slot = self._replayer.new_slot(system)
        self._tensors = [*system, *state]
        self._saved = [torch.empty_like(tensor) for tensor in self._tensors]
        self._replay: Replay | None = None
        self._needs_capture, self._stretch, self._queued, self._left = True, 1, 0, 0

    def start(self, count: int) -> None:
        self._queued = self._left = 0
        torch._foreach_copy_(self._saved, self._tensors)
        if self._needs_capture:
            # While the old graph lives, the new one takes over its memory, which is slow to allocate.
            old, self._replay = self._replay, None
            self._replay = self._engine.guarded(len(self._slot.system.positions), self._request, self._capture)
            self._needs_capture = False
            del old
        if self._replay is None:
            return super().start(count)
        self._queued, self._left = min(count, self._stretch), count
        for _ in range(self._queued):
            self._replay.graph.replay()

    def wait(self) -> None:
        neighbors = self._slot.neighbors
        while self._left:
            left, self._left = self._left, 0
            if self._has_grown():
                self._stretch, self._needs_capture = 1, True
                if neighbors.edge_demand > self._slot.edge_room:
                    self._replay, neighbors.edge_demand = None, int(_EDGE_HEADROOM * neighbors.edge_demand)
                self._go_back()
            else:
                self._stretch, left = max(self._stretch, 2 * self._queued), left - self._queued
            if left:
                self.start(left)

    def _has_grown(self) -> bool:
        try:
            return self._engine.guarded(len(self._slot.system.positions), self._request, self._slot.neighbors.grow)
        except Exception:
            self._go_back()  # The steps that overflowed must not stand.
            raise

    def _go_back(self) -> None:
        torch._foreach_copy_(self._tensors, self._saved)

    def _capture(self) -> "Replay | None":
        def around(compute: Callable[[], OutputBuffer]) -> None:
            self._step(lambda: with_integer_flags(outputs_for(self._slot.system, self._request, compute())))
            if not torch.cuda.is_current_stream_capturing():
                self._go_back()

        return self._replayer.capture(self._slot, self._request, around)


def with_integer_flags(outputs: Outputs) -> Outputs:
    return outputs._replace(flags=outputs.flags.int())
