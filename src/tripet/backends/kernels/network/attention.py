"""Ragged attention among each atom's tokens: its node, then its edges. One program per atom and head.

    p = softmax(q k^T + log f),  out = p v
    ds = p (d_out v^T - rowsum(d_out out)),  dq = ds k,  dk = ds^T q,  dv = p^T d_out,  d log f = colsum(ds)

The logit scale is folded into q, and the biases of k and v are folded away.

The gradient of the norm before them needs overlaps (see `products/epilogue.py`), which are at hand:

    q . dq = rowsum(ds q k^T),  k . dk + v . dv = colsum(ds q k^T + p d_out v^T)
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tripet.backends.kernels.dot import K_BLOCK, dot, split_shares, split_tile, transposed
from tripet.backends.kernels.launch import Card, launch
from tripet.backends.kernels.network import tiles
from tripet.backends.kernels.primitives import exp, follow_the_last_kernel
from tripet.numerics.precisions import Precision


@dataclass(frozen=True)
class Layout:
    heads: int
    head_width: int
    precision: Precision
    expected_edges: int
    is_hopper: bool

    @property
    def lanes(self) -> int:
        return max(16, triton.next_power_of_2(self.head_width))

    @property
    def passes(self) -> tuple[tiles.AttentionTile, tiles.AttentionTile]:
        return tiles.attention_tiles(self.lanes, self.expected_edges + 1, self.precision, self.is_hopper)

    @property
    def keeps_output(self) -> bool:
        """Whether the output is saved. An atom that fits one tile needs none, and if most do, the rest recompute it."""
        return not self.passes[1].whole


class TokenRows(NamedTuple):
    nodes: Any
    edges: Any


class Arrays(NamedTuple):
    qkv: TokenRows
    out: TokenRows | None
    statistics: TokenRows | None
    """Each softmax's maximum and 1 / sum, for the gradient."""
    log_weights: Any
    starts: Any
    edge_rows: Any
    live_atoms: Any


class Gradients(NamedTuple):
    out: TokenRows
    qkv: TokenRows
    log_weights: Any
    """The gradient is added to this. It has a column for each head, so that no two programs write one value."""
    bias: Any = None
    """The bias of q."""
    overlaps: TokenRows | None = None
    """For each token and head, its part of the overlap as a query, and its part as a key."""


class _Place(NamedTuple):
    atom: Any
    before_edges: Any
    """The edge of token t > 0 is this index plus t."""
    head: Any
    tokens: Any


class _Block(NamedTuple):
    """A block of one atom's tokens."""

    tokens: Any
    live: Any
    rows: Any
    """Each token's row: among the nodes for the node, and among the edges for the others."""


def attend(arrays: Arrays, gradients: Gradients | None, layout: Layout) -> None:
    """The forward pass, or with `gradients` the backward pass."""
    is_backward, programs = gradients is not None, (len(arrays.starts) - 1) * layout.heads
    tile = layout.passes[is_backward]
    options = {"num_warps": tile.warps, "num_stages": 1, "maxnreg": tile.registers}
    options |= Card.of(arrays.starts.device).early_start
    launch(attention, programs, arrays, gradients, is_backward, layout, tile, **options)


@triton.jit
def attention(arrays, gradients, BACKWARD: tl.constexpr, L: tl.constexpr, TILE: tl.constexpr):
    """`BACKWARD` is passed because Triton 3.6 cannot tell whether a tuple is None if one of its members is."""
    P: tl.constexpr = L.precision
    atom = tl.program_id(0) // L.heads
    start = tl.load(arrays.starts + atom)
    count = tl.load(arrays.starts + atom + 1) - start + 1
    place = _Place(atom.to(tl.int64), start.to(tl.int64) - 1, tl.program_id(0) % L.heads, count)
    is_live = atom < tl.load(arrays.live_atoms)
    follow_the_last_kernel()  # The loads above are safe: the edges were listed before the last kernel.
    if is_live:
        if TILE.whole and count <= TILE.whole:
            # With the constant 1 as their end, the loops and their running sums compile away.
            if not BACKWARD:
                _forward(arrays, place, 1, L, P, TILE.whole, TILE.whole)
            else:
                _backward(arrays, gradients, place, 1, L, P, TILE.whole, TILE.whole, True)
        else:
            if not BACKWARD or TILE.whole:  # See `Layout.keeps_output`.
                _forward(arrays, place, count, L, P, TILE.queries, TILE.keys)
            if BACKWARD:
                tl.debug_barrier()
                _backward(arrays, gradients, place, count, L, P, TILE.queries, TILE.keys, False)


@triton.jit
def _forward(arrays, place, end, L: tl.constexpr, P: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    for first_query in range(0, end, QUERIES):
        queries = _block(arrays, place, first_query, QUERIES)
        query_values = _load(arrays.qkv, place, queries, 0, 3, L)
        largest = tl.full((QUERIES,), -float("inf"), tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        result = tl.zeros_like(query_values)
        for first_key in range(0, end, KEYS):
            keys = _block(arrays, place, first_key, KEYS)
            key_values, values = _load(arrays.qkv, place, keys, 1, 3, L), _load(arrays.qkv, place, keys, 2, 3, L)
            bias = _key_bias(arrays.log_weights, place, keys)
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
        at, mask = _tile(arrays.out, place, queries, 0, 1, L)
        tl.store(at, result * inverse[:, None], mask)
        if arrays.statistics is not None:
            saved = _two_of_head(arrays.statistics, place, queries, L)
            tl.store(saved, largest, queries.live)
            tl.store(saved + 1, inverse, queries.live)


@triton.jit
def _backward(
    arrays,
    gradients,
    place,
    end,
    L: tl.constexpr,
    P: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WHOLE: tl.constexpr,
):
    lanes = tl.arange(0, L.lanes)[None, :].broadcast_to(KEYS, L.lanes)  # A single row would get another layout.
    for first_key in range(0, end, KEYS):
        keys = _block(arrays, place, first_key, KEYS)
        key_values, values = _load(arrays.qkv, place, keys, 1, 3, L), _load(arrays.qkv, place, keys, 2, 3, L)
        bias = _key_bias(arrays.log_weights, place, keys)
        slots = gradients.log_weights + (place.before_edges + keys.tokens) * L.heads + place.head
        is_edge = (keys.tokens > 0) & keys.live
        dk, dv, d_bias = tl.zeros_like(values), tl.zeros_like(values), tl.load(slots, is_edge, 0.0)
        key_overlaps, of_query_bias = tl.zeros_like(d_bias), 0.0
        if gradients.overlaps is not None:
            query_bias = tl.load(gradients.bias + place.head * L.head_width + lanes, lanes < L.head_width, 0.0)
            of_query_bias = tl.sum(key_values * query_bias, 1)[None, :]
        for first_query in range(0, end, QUERIES):
            queries = _block(arrays, place, first_query, QUERIES)
            query_values = _load(arrays.qkv, place, queries, 0, 3, L)
            d_out = _load(gradients.out, place, queries, 0, 1, L)
            saved = _two_of_head(arrays.statistics, place, queries, L)
            largest, inverse = tl.load(saved, queries.live, float("inf")), tl.load(saved + 1, queries.live, 0.0)
            if not WHOLE:
                mean = tl.sum(d_out * _load(arrays.out, place, queries, 0, 1, L), 1)
            q, q_unit = split_tile(query_values, P)
            k, k_unit = split_tile(key_values, P)
            v, v_unit = split_tile(values, P)
            do, do_unit = split_tile(d_out, P)
            logits = dot(q, transposed(k), P) * (q_unit * k_unit)
            shares = exp(logits + bias - largest[:, None]) * inverse[:, None]
            d_shares = dot(do, transposed(v), P) * (do_unit * v_unit)
            if WHOLE:
                mean = tl.sum(shares * d_shares, 1)
            d_logits = shares * (d_shares - mean[:, None])
            d_bias += tl.sum(d_logits, 0)
            query_overlaps = tl.sum(d_logits * (logits - of_query_bias), 1)
            key_overlaps += tl.sum(d_logits * logits + shares * d_shares, 0)
            p, p_unit = split_shares(shares, P)
            dv = tl.fma(dot(transposed(p), do, P), do_unit * p_unit, dv)
            ds, ds_unit = split_tile(d_logits, P)
            dq = dot(ds, k, P) * (ds_unit * k_unit)
            if gradients.overlaps is not None:
                at = _two_of_head(gradients.overlaps, place, queries, L)
                if first_key > 0:
                    query_overlaps += tl.load(at, queries.live, 0.0)
                tl.store(at, query_overlaps, queries.live)
            dq_at, mask = _tile(gradients.qkv, place, queries, 0, 3, L)
            if first_key > 0:
                dq += tl.load(dq_at, mask, 0.0)
            tl.store(dq_at, dq, mask)
            dk = tl.fma(dot(transposed(ds), q, P), ds_unit * q_unit, dk)
        dk_at, mask = _tile(gradients.qkv, place, keys, 1, 3, L)
        tl.store(dk_at, dk, mask)
        tl.store(dk_at + L.heads * L.head_width, dv, mask)
        tl.store(slots, d_bias, is_edge)
        if gradients.overlaps is not None:
            tl.store(_two_of_head(gradients.overlaps, place, keys, L) + 1, key_overlaps, keys.live)
        tl.debug_barrier()  # The next block of keys reads the dq that this one wrote.


@triton.jit
def _block(arrays, place, first, SIZE: tl.constexpr):
    tokens = first + tl.arange(0, SIZE)
    live, rows = tokens < place.tokens, place.before_edges + tokens
    if arrays.edge_rows is not None:
        rows = tl.load(arrays.edge_rows + rows, live & (tokens > 0), 0)
    return _Block(tokens, live, tl.where(tokens == 0, place.atom, rows))


@triton.jit
def _rows(rows, block, STRIDE: tl.constexpr):
    return tl.where(block.tokens == 0, rows.nodes, rows.edges) + block.rows * STRIDE


@triton.jit
def _two_of_head(rows, place, block, L: tl.constexpr):
    return _rows(rows, block, 2 * L.heads) + 2 * place.head


@triton.jit
def _tile(rows, place, block, SECTION: tl.constexpr, SECTIONS: tl.constexpr, L: tl.constexpr):
    """The pointers and the mask for this head's columns, in one of the SECTIONS of each token's row."""
    STRIDE: tl.constexpr = (K_BLOCK - 1 + SECTIONS * L.heads * L.head_width) // K_BLOCK * K_BLOCK
    lanes = tl.arange(0, L.lanes)[None, :]
    at = _rows(rows, block, STRIDE) + (place.head + SECTION * L.heads) * L.head_width
    return at[:, None] + lanes, block.live[:, None] & (lanes < L.head_width)


@triton.jit
def _load(rows, place, block, SECTION: tl.constexpr, SECTIONS: tl.constexpr, L: tl.constexpr):
    at, mask = _tile(rows, place, block, SECTION, SECTIONS, L)
    return tl.load(at, mask, 0.0)


@triton.jit
def _key_bias(log_weights, place, keys):
    bias = tl.load(log_weights + place.before_edges + keys.tokens, (keys.tokens > 0) & keys.live, 0.0)
    return tl.where(keys.live, bias, -float("inf"))[None, :]
