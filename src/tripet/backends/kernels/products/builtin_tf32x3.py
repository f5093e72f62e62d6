"""A plain product with Triton's own `tf32x3`, as a peer for the benchmark."""

import triton
import triton.language as tl
from torch import Tensor

_TILE, _DEPTH = 128, 32


def builtin_tf32x3(a: Tensor, b: Tensor) -> Tensor:
    """For a contiguous `a` and a transposed contiguous `b`, of sizes that the tiles divide."""
    (rows, depth), width = a.shape, b.shape[1]
    assert a.is_contiguous() and b.T.is_contiguous() and rows % _TILE == width % _TILE == depth % _DEPTH == 0
    out = a.new_empty(rows, width)
    _product[(rows * width // _TILE**2,)](out, a, b, width, depth, _TILE, _DEPTH, num_warps=8)
    return out


@triton.jit
def _product(out, a, b, width, depth, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = (tl.program_id(0) // (width // TILE) * TILE + tl.arange(0, TILE)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % (width // TILE) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, DEPTH)
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, depth, DEPTH):
        left, right = tl.load(a + rows * depth + k + inner[None, :]), tl.load(b + columns * depth + k + inner[:, None])
        total = tl.dot(left, right, total, input_precision="tf32x3")
    tl.store(out + rows * width + columns, total)
