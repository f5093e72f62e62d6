"""Rows of activations, the streams that they live on, and the slots where their gradients gather."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class RowSet:
    """The nodes or the edges. Their kernels run on separate streams, since only attention joins them."""

    count: int
    """Rows to make room for. Only `live_rows` of them, a number on the device, are computed."""
    live_rows: Tensor
    stream: torch.cuda.Stream | None
    expected_rows: int = 0
    """What tiles are chosen for. It depends on the atoms alone, so bits do not depend on the room for edges."""
    starts_early: bool = True
    """Whether a product is set up while the kernel before it ends."""

    @property
    def capacity(self) -> int:
        """Kernels need an address, even for a pair of rows."""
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


@dataclass
class Slot:
    """Where the gradient of some rows gathers. It does not hold the rows, which are freed unless a gradient needs them.

    For activated rows it is the gradient before the activation: whoever computes it applies `kind`.
    """

    terms: list[Tensor] = field(default_factory=list)
    kind: str = "none"
    saved: Tensor | None = None
    gated_output: Tensor | None = None
    normed_bias: Tensor | None = None
    """If the rows' product normalised its x, its bias. Whoever computes the gradient then finds the `overlaps` too."""
    overlaps: Tensor | None = None

    def take_term(self) -> Tensor | None:
        """A term for a kernel to add in passing."""
        return self.terms.pop() if self.terms else None


@dataclass(frozen=True)
class FusedRows:
    data: Tensor
    width: int
    row_set: RowSet
    slot: Slot | None
    """None if the rows do not depend on the positions."""
    paired: bool = False
    """Whether they stand for each edge beside its reverse, which is the row next to it."""


@contextmanager
def joined(nodes: RowSet) -> Iterator[None]:
    """Work on the current stream that comes after all node work so far, and before all node work to come."""
    if nodes.stream:
        torch.cuda.current_stream().wait_stream(nodes.stream)
    yield
    if nodes.stream:
        nodes.stream.wait_stream(torch.cuda.current_stream())
