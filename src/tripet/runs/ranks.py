"""Messages between the ranks of a run, which are the processes of `torchrun`, or this one alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
R = TypeVar("R")


class RankGroup:
    """Rank 0 leads: it alone writes and reports."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.leads, self.size = rank == 0, size
        # The messages are host objects, so they use gloo even where the engine's tensors use NCCL.
        self._group = dist.new_group(backend="gloo") if size > 1 else None

    def largest(self, value: int) -> int:
        if self.size == 1:
            return value
        values = torch.tensor([value], device="cpu")
        with _reporting_losses():
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        return int(values)

    def scatter(self, messages: Sequence[T] | None) -> T:
        """Give each rank its own message. Only the leader passes the list."""
        received: list[Any] = [messages[0] if messages else None]
        if self.size > 1:
            with _reporting_losses():
                dist.scatter_object_list(received, list(messages) if messages else None, src=0, group=self._group)
        return received[0]

    def broadcast(self, value: Any) -> Any:
        """The leader's value, on every rank."""
        return self.scatter([value] * self.size if self.leads else None)

    def gather(self, message: T) -> list[T]:
        """Every rank's message, on the leader."""
        messages = [message] * self.size
        if self.size > 1:
            with _reporting_losses():
                dist.gather_object(message, messages if self.leads else None, dst=0, group=self._group)
        return messages

    def map(self, work: Callable[[T], R], messages: Sequence[T]) -> list[R]:
        """Have each rank do `work` on its message. The leader calls this while the others `serve`."""
        return self.gather(work(self.scatter(messages)))

    def serve(self, work: Callable[[T], R]) -> None:
        message: T | None
        while (message := self.scatter(None)) is not None:
            self.gather(work(message))

    def dismiss(self) -> None:
        self.scatter([None] * self.size)


@contextmanager
def _reporting_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError("another rank has stopped, so this one does too") from error
