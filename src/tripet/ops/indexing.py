"""Gathers and sums whose results, and gradients, have the same bits on every run.

Torch has two forms of each. One uses atomics on a GPU, the other on a CPU. They take NumPy's arrays too, whose calls
are several times cheaper than torch's, and that is what counts in a small system.
"""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)


def library_of(values: Tensor | np.ndarray) -> Any:
    return np if isinstance(values, np.ndarray) else torch


def numpy_on_cpu(values: Tensor) -> Any:
    """A CPU tensor as a NumPy array over the same memory. A GPU tensor stays as it is."""
    return values if values.is_cuda else values.numpy()


def tensor_of(values: Tensor | np.ndarray) -> Tensor:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def gather(values: Array, index: Array) -> Array:
    if isinstance(values, np.ndarray):
        return values.take(index, 0)
    return values[index] if values.is_cuda else values.index_select(0, index)


def sum_into(count: int, index: Array, values: Array) -> Array:
    """`count` rows, where row k is the sum of the values whose index is k. NumPy's have one axis or two."""
    if isinstance(values, np.ndarray):
        if values.ndim == 1:
            return np.bincount(index, values, count)
        width = values.shape[1]
        places = index[:, None] * width + np.arange(width)
        return np.bincount(places.ravel(), values.ravel(), count * width).reshape(count, width)
    totals = values.new_zeros(count, *values.shape[1:])
    return totals.index_put((index,), values, accumulate=True) if values.is_cuda else totals.index_add(0, index, values)


def in_order_of_reverses(centres: Array, neighbors: Array, atoms: int) -> Array:
    """The edges' indices, sorted as their reverses are. If all edges are given, that is each one's reverse."""
    keys = (neighbors.long() if isinstance(neighbors, Tensor) else neighbors) * atoms + centres
    # Negating shifts reverses their order, so the images of one pair come backwards in the reversed pair.
    return len(centres) - 1 - library_of(keys).flipud(keys).argsort(stable=True)
