"""Sums over each structure's rows, and 3 x 3 algebra, in forms that fit a CUDA graph and repeat their bits."""

import numpy as np
import torch
from ase.stress import voigt_6_to_full_3x3_stress
from torch import Tensor

VOIGT_TO_MATRIX = voigt_6_to_full_3x3_stress(np.eye(6)).reshape(6, 9)

_PIECE = 128
"""On a GPU one thread adds up a whole segment, so long ones are summed in pieces of this many rows first."""


class Segments:
    """Divides `rows` rows into at most `count` consecutive segments. Rows after the last belong to no sum."""

    def __init__(self, rows: int, count: int, device: torch.device) -> None:
        self.rows, self.count = rows, count
        self.owners = torch.zeros(rows, dtype=torch.int64, device=device)
        self._piece_starts = torch.zeros(rows // _PIECE + count + 1, dtype=torch.int64, device=device)
        self._first_pieces = torch.zeros(count + 1, dtype=torch.int64, device=device)

    def cut(self, sizes: np.ndarray) -> None:
        """Set the lengths of the segments."""
        owners = np.repeat(np.arange(len(sizes)), sizes)
        places = np.arange(len(owners)) - (np.cumsum(sizes) - sizes)[owners]
        first_pieces = np.cumsum(np.append(0, -(-sizes // _PIECE)))
        fill(self.owners, owners)
        fill(self._piece_starts, np.flatnonzero(places % _PIECE == 0), len(owners))
        fill(self._first_pieces, first_pieces, first_pieces[-1])

    def sum(self, rows: Tensor) -> Tensor:
        return self._reduce(rows, "sum")

    def max(self, rows: Tensor) -> Tensor:
        """Each segment's largest value, or zero if that is larger."""
        return self._reduce(rows, "max")

    def spread(self, values: Tensor) -> Tensor:
        """Repeat each segment's value for each of its rows."""
        return values.index_select(0, self.owners)

    def transform(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its segment's matrix."""
        return times(vectors, self.spread(matrices))

    def _reduce(self, rows: Tensor, how: str) -> Tensor:
        for offsets in (self._piece_starts, self._first_pieces):
            rows = torch.segment_reduce(rows, how, offsets=offsets, unsafe=True, initial=0.0)
        return rows


class EvenSegments(Segments):
    """Segments of one length that fill the tensors. They take fewer kernels."""

    def sum(self, rows: Tensor) -> Tensor:
        return self._grouped(rows).sum(1)

    def transform(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        return times(self._grouped(vectors), matrices[:, None]).flatten(0, 1)

    def _grouped(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.count, -1))


def times(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each row vector by its own matrix. `torch.bmm` is slower on so many tiny ones."""
    return (vectors[..., None] * matrices).sum(-2)


def outer(vectors: Tensor) -> Tensor:
    return vectors[:, :, None] * vectors[:, None]


def trace(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).sum(1)


def inverse(matrices: Tensor) -> Tensor:
    """Invert (B, 3, 3) by cofactors, because torch's own inverse waits for the device."""
    cofactors = torch.linalg.cross(matrices.roll(-1, 1), matrices.roll(-2, 1))
    return cofactors.mT / (matrices[:, 0] * cofactors[:, 0]).sum(1)[:, None, None]


def assign(target: Tensor, where: Tensor, values: Tensor) -> None:
    """Change the rows of `target` where the mask holds."""
    torch.where(where.view(-1, *[1] * (target.ndim - 1)), values, target, out=target)


def fill(target: Tensor, head: np.ndarray, rest: float = 0) -> None:
    """Copy an array from the host into the first rows."""
    target[: len(head)] = torch.from_numpy(head)
    target[len(head) :] = rest


def download(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy the tensors to the host, waiting for the device only once."""
    copies = {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    # The copies are in pinned memory, which is scarce, so the caller gets ordinary ones to keep.
    return {name: copy.numpy().copy() for name, copy in copies.items()}
