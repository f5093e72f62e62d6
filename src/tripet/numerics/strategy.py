"""Which products are worth splitting. `eager` splits all of them; `performant` those where that is faster."""

import sys
from dataclasses import dataclass
from functools import cached_property

from tripet.errors import InputError
from tripet.numerics.precisions import PRECISIONS, Precision

STRATEGIES = ("eager", "performant")

THINNEST = 16
"""The narrowest operand that is worth splitting. A narrower one leaves most of a Tensor Core tile empty."""

_DATA_CENTRE_RATES = {80: 16.0, 90: 14.8, 100: 30.0, 103: 30.0}

_FP32_KERNEL_SHARE = 0.5
"""The share of the card's FP32 rate that the engine's own FP32 kernel reaches: 32 of 67 TFLOP/s on an H200."""

_LEAST_STANDALONE_WORK = 2 * 10**9
"""Multiply-adds that cuBLAS finishes on an H200 in the time it takes to launch a split product from Python."""


def tensor_rate(capability: int, card_name: str) -> float:
    """The dense rate of FP16 products summed in FP32, over the FP32 rate, from NVIDIA's data sheets."""
    return _DATA_CENTRE_RATES.get(capability, 2.0 if "GeForce" in card_name else 4.0)


@dataclass(frozen=True)
class Arithmetic:
    """A precision and a strategy on one device. A device without Tensor Cores has a `tensor_rate` of 0."""

    precision: Precision
    strategy: str
    tensor_rate: float

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InputError(f"unknown strategy {self.strategy!r}; choose from {', '.join(STRATEGIES)}")

    @cached_property
    def least_split_work(self) -> int:
        """Outside the engine, a product with fewer multiply-adds than this runs in FP32."""
        if self.precision.name == "fp32":
            return sys.maxsize
        if self.precision.is_native or self.strategy == "eager":
            return 0
        return _LEAST_STANDALONE_WORK if self._gain > 1 else sys.maxsize

    def for_product(self, depth: int, width: int, rows: int | None = None) -> Precision:
        """The precision of a product. `rows` is given for a product on its own, outside the engine's CUDA graph."""
        if self.strategy == "eager" or self.precision.is_native:
            return self.precision
        pays = self._gain > _FP32_KERNEL_SHARE if rows is None else rows * depth * width >= self.least_split_work
        return self.precision if pays and min(depth, width) >= THINNEST else PRECISIONS["fp32"]

    def for_attention(self, head_width: int) -> Precision:
        return self.for_product(head_width, head_width)

    @property
    def _gain(self) -> float:
        """The scheme's peak rate over FP32's. A TF32 product takes as long as two of FP16."""
        return self.tensor_rate / (len(self.precision.terms) * self.precision.part_bytes / 2)
