"""Rows of activations, the streams that they live on, and the terms of their gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowSet:
    """The nodes or the edges. Their kernels run on separate streams, since only attention joins them."""

    count: int
    """The number of rows to make room for. Only `live_rows` of them, a number on the device, are computed."""
    live_rows: Tensor
    stream: torch.cuda.Stream | None
    expected_rows: int = 0
    """The row count that tiles are chosen for. It follows the atoms alone, so bits do not depend on the edges' room."""
    starts_early: bool = True
    """Whether a product is set up while the kernel before it ends."""

    @property
    def capacity(self) -> int:
        """The rows to allocate: at least one pair, since kernels need an address."""
        return max(2, self.count)

    def holding(self, values: Tensor) -> Tensor:
        """`values`, or a placeholder if there are none: kernels need an address."""
        return values if self.count else self.empty(values.shape[1])

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def empty(self, columns: int) -> Tensor:
        """Memory is taken on the set's own stream, so that it is never reused while that stream still needs it."""
        with self.active():
            return torch.empty(self.capacity, columns, dtype=torch.float32, device=self.live_rows.device)


GradientTerms = list[Tensor] | None
"""The terms of some rows' gradient that have been found so far. None if no gradient is wanted for the rows."""


class FusedRows(NamedTuple):
    data: Tensor
    row_set: RowSet
    source: GradientTerms
    """Records keep only this, so `data` is freed unless a gradient needs it."""
    width: int


@contextmanager
def joined(nodes: RowSet) -> Iterator[None]:
    """A context for work on the current stream that follows all node work so far, and precedes all that is to come."""
    if nodes.stream:
        torch.cuda.current_stream().wait_stream(nodes.stream)
    yield
    if nodes.stream:
        nodes.stream.wait_stream(torch.cuda.current_stream())
