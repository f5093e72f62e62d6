"""Split-precision products as a drop-in for any FP32 torch model."""

from tripet.nn.compute import record_products
from tripet.nn.functional import matmul
from tripet.nn.linear import Conversion, Linear, convert

__all__ = ["Conversion", "Linear", "convert", "matmul", "record_products"]
