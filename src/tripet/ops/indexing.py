"""Gathers and sums whose results, and gradients, have the same bits on every run.

Torch has two forms of each. One uses atomics on a GPU, the other on a CPU.
"""

from torch import Tensor


def gather(values: Tensor, index: Tensor) -> Tensor:
    return values[index] if values.is_cuda else values.index_select(0, index)


def sum_into(count: int, index: Tensor, values: Tensor) -> Tensor:
    """`count` rows, where row k is the sum of the values whose index is k."""
    totals = values.new_zeros(count, *values.shape[1:])
    return totals.index_put((index,), values, accumulate=True) if values.is_cuda else totals.index_add(0, index, values)
