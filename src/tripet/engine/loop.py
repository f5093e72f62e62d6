"""Repeat a step of motion together with its force call, on a GPU as one CUDA graph."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tripet.engine.engine import outputs_for
from tripet.engine.heads import Request
from tripet.structures.output_buffer import OutputBuffer
from tripet.structures.system import Outputs, System

if TYPE_CHECKING:
    from tripet.engine.replay import Replayer

Step = Callable[[Callable[[], Outputs]], object]
"""One step of motion. It calls its argument once, for the system's current outputs, and changes tensors in place.

To be captured, it must not read the device, make tensors from host data, or keep any state outside its tensors.
"""


class Loop:
    """Repeats `step` from Python. `compute` is the force call that it is given."""

    def __init__(self, step: Step, compute: Callable[[], Outputs]) -> None:
        self._step, self._compute = step, compute

    def start(self, count: int) -> None:
        """Begin `count` steps. Nothing may touch their tensors until `wait` returns."""
        for _ in range(count):
            self._step(self._compute)

    def wait(self) -> None:
        """Wait for the steps that `start` began. From Python they are finished already."""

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
        replayer: "Replayer",
        system: System,
        state: Sequence[Tensor],
        request: Request,
        guarded: Callable[[Callable[[], Any]], Any],
    ) -> None:
        super().__init__(step, compute)
        self._replayer, self._request, self._guarded = replayer, request, guarded
        self._slot = replayer.new_slot(system)
        self._tensors = [*system, *state]
        self._saved = [torch.empty_like(tensor) for tensor in self._tensors]
        self._needs_capture, self._stretch, self._queued, self._left = True, 1, 0, 0

    def start(self, count: int) -> None:
        self._queued = self._left = 0
        torch._foreach_copy_(self._saved, self._tensors)
        if self._needs_capture:
            # The old graph is kept alive so that the new one reuses its memory, which is slow to allocate.
            old = self._slot.replays.pop(self._request, None)
            self._guarded(lambda: self._replayer.capture(self._slot, self._request, self._step_around))
            self._needs_capture = False
            del old
        if (replay := self._slot.replays.get(self._request)) is None:
            return super().start(count)
        self._queued, self._left = min(count, self._stretch), count
        for _ in range(self._queued):
            replay.graph.replay()

    def wait(self) -> None:
        while self._left:
            left, self._left = self._left, 0
            if self._has_grown():
                self._stretch, self._needs_capture = 1, True
                self._go_back()
            else:
                self._stretch, left = max(self._stretch, 2 * self._queued), left - self._queued
            if left:
                self.start(left)

    def _has_grown(self) -> bool:
        try:
            return self._guarded(self._slot.grow)
        except Exception:
            self._go_back()  # The steps that overflowed gave wrong results, so they are undone.
            raise

    def _go_back(self) -> None:
        torch._foreach_copy_(self._tensors, self._saved)

    def _step_around(self, compute: Callable[[], OutputBuffer]) -> None:
        self._step(lambda: with_integer_flags(outputs_for(self._slot.system, self._request, compute())))
        if not torch.cuda.is_current_stream_capturing():
            self._go_back()  # That was the rehearsal, which only compiles the kernels.


def with_integer_flags(outputs: Outputs) -> Outputs:
    return outputs._replace(flags=outputs.flags.int())
