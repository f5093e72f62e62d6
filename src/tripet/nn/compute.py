"""Compute one product in the arithmetic named, out of autograd's sight, and keep a record of it if asked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from math import prod

import torch
from torch import Tensor

from tripet.numerics.emulation import emulated_product
from tripet.numerics.selection import select_arithmetic, select_device
from tripet.numerics.strategy import Arithmetic
from tripet.numerics.torch_state import exact_arithmetic


@dataclass(frozen=True)
class ProductRun:
    batches: int
    rows: int
    depth: int
    width: int
    precision: str


# Not a context variable: gradients run on autograd's own threads.
recordings: list[list[ProductRun]] = []


@contextmanager
def record_products() -> Iterator[list[ProductRun]]:
    """Collects what each product runs as while the block is active, gradients included."""
    recordings.append([])
    try:
        yield recordings[-1]
    finally:
        recordings.pop()


@cache
def arithmetic_on(device: torch.device, precision: str, strategy: str | None) -> Arithmetic:
    return select_arithmetic(precision, strategy, device)


def compute(x: Tensor, weight: Tensor, bias: Tensor | None, precision: str, strategy: str | None) -> Tensor:
    """x @ weight.mT + bias. Either `weight` is one matrix, or both have one batch axis."""
    device, shape = x.device, weight.shape
    width, depth = shape[-2], shape[-1]
    rows = prod(x.shape[:-1])
    chosen = arithmetic_on(device, precision, strategy).for_product(depth, width, rows)
    for recording in recordings:
        batches = prod(shape[:-2])
        recording.append(ProductRun(batches, rows // max(batches, 1), depth, width, chosen.name))
    is_split = rows * depth * width and not chosen.is_native
    if is_split and (kernels := _kernels_on(device)):
        if device.index == torch.cuda.current_device():
            return kernels(x, weight, bias, chosen)
        with torch.cuda.device(device):
            return kernels(x, weight, bias, chosen)
    with exact_arithmetic(device):
        if chosen.name == "fp64":
            out = (x.double() @ weight.mT.double()).float()
        else:
            out = emulated_product(x, weight.mT, chosen) if is_split else x @ weight.mT
    return (out if bias is None else out.add_(bias)).contiguous()


@cache
def _kernels_on(device: torch.device) -> Callable[..., Tensor] | None:
    if select_device(device).type == "cpu":
        return None
    from tripet.backends.kernels.products.multiply import probed_card
    from tripet.backends.kernels.products.standalone import standalone_product

    with torch.cuda.device(device):
        return partial(standalone_product, probed_card(device))
