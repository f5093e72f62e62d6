"""Ragged attention among each atom's tokens: its node, then its edges. One program per atom and head.

    p = softmax(q k^T + log f),  out = p v
    ds = p (d_out v^T - rowsum(d_out out)),  dq = ds k,  dk = ds^T q,  dv = p^T d_out,  d log f = colsum(ds)

Arrays come in pairs of (node rows, edge rows). The logit scale is folded into q.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from tripet.kernels import tiles
from tripet.kernels.dot import K_BLOCK, dot, split_shares, split_tile, transposed
from tripet.kernels.launch import launch
from tripet.kernels.primitives import exp
from tripet.numerics.precisions import Precision


@dataclass(frozen=True)
class Layout:
    heads: int
    head_width: int
    precision: Precision
    expected_edges: int

    @property
    def lanes(self) -> int:
        return max(16, triton.next_power_of_2(self.head_width))


def forward(arrays: tuple[Any, ...], layout: Layout) -> None:
    """`arrays` is (qkv, out, statistics, log f, edge starts). `statistics` keeps each softmax's maximum and 1 / sum."""
    _launch(arrays, None, layout)


def backward(arrays: tuple[Any, ...], gradients: tuple[Any, ...], layout: Layout) -> None:
    """`gradients` is (d_out, d_qkv, d log f). The last is added to, and has a column per head so no programs meet."""
    _launch(arrays, gradients, layout)


def _launch(arrays: tuple[Any, ...], gradients: tuple[Any, ...] | None, layout: Layout) -> None:
    tile = tiles.attention_tiles(layout.lanes, layout.expected_edges + 1, layout.precision)[gradients is not None]
    programs = (len(arrays[-1]) - 1) * layout.heads
    options = {"num_warps": tile.warps, "num_stages": 1, "maxnreg": tile.registers}
    launch(attention, programs, arrays, gradients, layout, tile, **options)


@triton.jit
def attention(arrays, gradients, L: tl.constexpr, TILE: tl.constexpr):
    atom = tl.program_id(0) // L.heads
    start = tl.load(arrays[4] + atom)
    count = tl.load(arrays[4] + atom + 1) - start + 1
    # Token t > 0 is the edge in row place[1] + t.
    place = atom.to(tl.int64), start.to(tl.int64) - 1, tl.program_id(0) % L.heads, count
    if TILE.whole and count <= TILE.whole:
        _pass(arrays, gradients, place, 1, L, TILE.whole, TILE.whole)
    else:
        _pass(arrays, gradients, place, count, L, TILE.queries, TILE.keys)


@triton.jit
def _pass(arrays, gradients, place, end, L: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """With the constant 1 as `end`, the loops and their running sums compile away."""
    P: tl.constexpr = L.precision
    if gradients is None:
        _forward(arrays, place, end, L, P, QUERIES, KEYS)
    else:
        _backward(arrays, gradients, place, end, L, P, QUERIES, KEYS)


@triton.jit
def _forward(arrays, place, end, L: tl.constexpr, P: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    qkv, out, statistics, log_weights, _ = arrays
    for first_query in range(0, end, QUERIES):
        queries = first_query + tl.arange(0, QUERIES)
        query_values = _load(qkv, place, queries, 0, 3, L)
        largest = tl.full((QUERIES,), -float("inf"), tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        result = tl.zeros_like(query_values)
        for first_key in range(0, end, KEYS):
            keys = first_key + tl.arange(0, KEYS)
            key_values, values = _load(qkv, place, keys, 1, 3, L), _load(qkv, place, keys, 2, 3, L)
            bias = _key_bias(log_weights, place, keys)
            q, q_unit = split_tile(query_values, P)
            k, k_unit = split_tile(key_values, P)
            v, v_unit = split_tile(values, P)
            logits = dot(q, transposed(k), P) * (q_unit * k_unit) + bias
            previous, largest = largest, tl.maximum(largest, tl.max(logits, 1))
            shares, decay = exp(logits - largest[:, None]), exp(previous - largest)
            total = total * decay + tl.sum(shares, 1)
            p, p_unit = split_shares(shares, P)
            result = tl.fma(dot(p, v, P), v_unit * p_unit, result * decay[:, None])
        inverse = tl.div_rn(1.0, total)
        at, mask = _tile(out, place, queries, 0, 1, L)
        tl.store(at, result * inverse[:, None], mask)
        saved = _rows(statistics, place, queries, 2 * L.heads) + 2 * place[2]
        tl.store(saved, largest, queries < place[3])
        tl.store(saved + 1, inverse, queries < place[3])


@triton.jit
def _backward(
    arrays, gradients, place, end, L: tl.constexpr, P: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr
):
    qkv, out, statistics, log_weights, _ = arrays
    out_gradient, qkv_gradient, log_weight_gradients = gradients
    for first_key in range(0, end, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        key_values, values = _load(qkv, place, keys, 1, 3, L), _load(qkv, place, keys, 2, 3, L)
        bias = _key_bias(log_weights, place, keys)
        slots, is_edge = log_weight_gradients + (place[1] + keys) * L.heads + place[2], (keys > 0) & (keys < place[3])
        dk, dv, d_bias = tl.zeros_like(values), tl.zeros_like(values), tl.load(slots, is_edge, 0.0)
        for first_query in range(0, end, QUERIES):
            queries = first_query + tl.arange(0, QUERIES)
            query_values, d_out = _load(qkv, place, queries, 0, 3, L), _load(out_gradient, place, queries, 0, 1, L)
            saved, live = _rows(statistics, place, queries, 2 * L.heads) + 2 * place[2], queries < place[3]
            largest, inverse = tl.load(saved, live, float("inf")), tl.load(saved + 1, live, 0.0)
            mean = tl.sum(d_out * _load(out, place, queries, 0, 1, L), 1)
            q, q_unit = split_tile(query_values, P)
            k, k_unit = split_tile(key_values, P)
            v, v_unit = split_tile(values, P)
            do, do_unit = split_tile(d_out, P)
            logits = dot(q, transposed(k), P) * (q_unit * k_unit) + bias
            shares = exp(logits - largest[:, None]) * inverse[:, None]
            p, p_unit = split_shares(shares, P)
            dv = tl.fma(dot(transposed(p), do, P), do_unit * p_unit, dv)
            d_logits = shares * (dot(do, transposed(v), P) * (do_unit * v_unit) - mean[:, None])
            d_bias += tl.sum(d_logits, 0)
            ds, ds_unit = split_tile(d_logits, P)
            at, mask = _tile(qkv_gradient, place, queries, 0, 3, L)
            dq = dot(ds, k, P) * (ds_unit * k_unit)
            if first_key > 0:
                dq += tl.load(at, mask, 0.0)
            tl.store(at, dq, mask)
            dk = tl.fma(dot(transposed(ds), q, P), ds_unit * q_unit, dk)
        at, mask = _tile(qkv_gradient, place, keys, 1, 3, L)
        tl.store(at, dk, mask)
        tl.store(at + L.heads * L.head_width, dv, mask)
        tl.store(slots, d_bias, is_edge)
        tl.debug_barrier()  # The next block of keys reads the dq that this one wrote.


@triton.jit
def _rows(pair, place, tokens, STRIDE: tl.constexpr):
    return tl.where(tokens == 0, pair[0] + place[0] * STRIDE, pair[1] + place[1] * STRIDE) + tokens * STRIDE


@triton.jit
def _head_rows(pair, place, tokens, SECTION: tl.constexpr, SECTIONS: tl.constexpr, L: tl.constexpr):
    """Where this head's part of one of the SECTIONS of each token's row begins."""
    STRIDE: tl.constexpr = (K_BLOCK - 1 + SECTIONS * L.heads * L.head_width) // K_BLOCK * K_BLOCK
    return _rows(pair, place, tokens, STRIDE) + (place[2] + SECTION * L.heads) * L.head_width


@triton.jit
def _tile(pair, place, tokens, SECTION: tl.constexpr, SECTIONS: tl.constexpr, L: tl.constexpr):
    lanes = tl.arange(0, L.lanes)[None, :]
    at = _head_rows(pair, place, tokens, SECTION, SECTIONS, L)[:, None] + lanes
    return at, (tokens < place[3])[:, None] & (lanes < L.head_width)


@triton.jit
def _load(pair, place, tokens, SECTION: tl.constexpr, SECTIONS: tl.constexpr, L: tl.constexpr):
    at, mask = _tile(pair, place, tokens, SECTION, SECTIONS, L)
    return tl.load(at, mask, 0.0)


@triton.jit
def _key_bias(log_weights, place, keys):
    bias = tl.load(log_weights + place[1] + keys, (keys > 0) & (keys < place[3]), 0.0)
    return tl.where(keys < place[3], bias, -float("inf"))[None, :]
