"""Split-precision products as a drop-in for any FP32 torch model."""

from tripet.nn.functional import matmul, record_products
from tripet.nn.linear import Conversion, Linear, convert

__all__ = ["Conversion", "Linear", "convert", "matmul", "record_products"]
