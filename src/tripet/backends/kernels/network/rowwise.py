"""Kernels that treat each row alone: gathers, norms, and the ends of the network.

Rows are STRIDE apart and hold WIDTH values, then zeros. A program takes ROWS rows; LANES is a power of two.
"""

import triton
import triton.language as tl

from tripet.backends.kernels.primitives import follow_the_last_kernel, inverse_rms, sigmoid, silu_slope


@triton.jit
def gather_and_add(
    out, source, index, addend, factor, live_rows, STRIDE: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr
):
    """out = factor (source[index] + addend). `index` and `addend` may be None."""
    rows, live, lanes = _tile(live_rows, ROWS, LANES)
    mask = live & (lanes < STRIDE)
    picked = _picked(rows, live, index)
    y = tl.load(source + picked * STRIDE + lanes, mask)
    if addend is not None:
        y += tl.load(addend + rows * STRIDE + lanes, mask)
    tl.store(out + rows * STRIDE + lanes, y * factor, mask)


@triton.jit
def norm_forward(
    out,
    x,
    gain,
    bias,
    epsilon,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    live_rows,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    rows, live, lanes = _tile(live_rows, ROWS, LANES)
    at, mask = rows * STRIDE + lanes, live & (lanes < STRIDE)
    y, _ = _normalized(tl.load(x + at, mask, 0.0), lanes, epsilon, CENTRED, WIDTH)
    y = y * tl.load(gain + lanes, lanes < WIDTH, 0.0) + tl.load(bias + lanes, lanes < WIDTH, 0.0)
    tl.store(out + at, y, mask)


@triton.jit
def norm_backward(
    out,
    x,
    gradient,
    addend,
    gain,
    epsilon,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    live_rows,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """dx = (g - mean(g) - y mean(g y)) / rms + addend, for the normalised y."""
    rows, live, lanes = _tile(live_rows, ROWS, LANES)
    at, mask = rows * STRIDE + lanes, live & (lanes < STRIDE)
    values, g = tl.load(x + at, mask, 0.0), tl.load(gradient + at, mask, 0.0)
    extra = 0.0 if addend is None else tl.load(addend + at, mask)
    y, factor = _normalized(values, lanes, epsilon, CENTRED, WIDTH)
    g *= tl.load(gain + lanes, lanes < WIDTH, 0.0)
    if CENTRED:
        g = _less(g, _mean(g, WIDTH), lanes, WIDTH)
    tl.store(out + at, (g - y * _mean(g * y, WIDTH)) * factor + extra, mask)


@triton.jit
def pool(
    out,
    nodes,
    edges,
    log_weights,
    starts,
    edge_rows,
    live_atoms,
    OUT: tl.constexpr,
    NODE_WIDTH: tl.constexpr,
    NODE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
):
    """One program per atom. See `Ops.read_out`."""
    atom, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if atom < tl.load(live_atoms):
        sums, weights = tl.zeros((8, LANES), tl.float32), tl.zeros((8,), tl.float32)
        end = tl.load(starts + atom + 1)
        for first in range(tl.load(starts + atom), end, 8):
            own = (first + tl.arange(0, 8)).to(tl.int64)
            f = tl.exp(tl.load(log_weights + own, own < end, -float("inf")))
            rows, mask = _picked(own, own < end, edge_rows), (own < end)[:, None] & (lanes < WIDTH)[None, :]
            sums += f[:, None] * tl.load(edges + rows[:, None] * STRIDE + lanes[None, :], mask, 0.0)
            weights += f
        row = out + atom * OUT
        for column in range(0, NODE_WIDTH, LANES):
            within = column + lanes < NODE_WIDTH
            tl.store(row + column + lanes, tl.load(nodes + atom * NODE_STRIDE + column + lanes, within), within)
        tl.store(row + NODE_WIDTH + lanes, tl.sum(sums, 0), lanes < WIDTH)
        tl.store(row + NODE_WIDTH + WIDTH, 1.0)
        tl.store(row + NODE_WIDTH + WIDTH + 1, tl.sum(weights, 0))


@triton.jit
def project(
    energies,
    gradient,
    features,
    weight,
    bias,
    log_weights,
    row_edges,
    centres,
    BY_ATOM: tl.constexpr,
    live_rows,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Add f (features . weight + bias) to `energies`. With BY_ATOM, each atom has its own weight and bias.

    With a `gradient`, the features are given before their SiLU, and the backward pass starts through it.
    """
    rows, live, lanes = _tile(live_rows, ROWS, LANES)
    at, mask, owners = rows * STRIDE + lanes, live & (lanes < STRIDE), _picked(rows, live, row_edges)
    if BY_ATOM:
        atoms = _picked(owners, live, centres)
        w, offset = tl.load(weight + atoms * STRIDE + lanes, mask, 0.0), tl.load(bias + atoms, live, 0.0)
    else:
        w, offset = tl.load(weight + lanes, lanes < STRIDE, 0.0), tl.load(bias)
    given = tl.load(features + at, mask, 0.0)
    activated = given if gradient is None else given * sigmoid(given)
    energy, slope = tl.sum(activated * w, 1)[:, None].to(tl.float64) + offset, silu_slope(given)
    if log_weights is not None:
        f = tl.exp(tl.load(log_weights + owners, live, 0.0).to(tl.float64))
        energy *= f
        slope *= f.to(tl.float32)
    tl.store(energies + owners, tl.load(energies + owners, live) + energy, live)
    if gradient is not None:
        tl.store(gradient + at, slope * w, mask)


@triton.jit
def geometry_backward(
    out, gradient, weights, row_edges, live_rows, STRIDE: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr
):
    """Add gradient @ weights.T to the (x, y, z, d) gradients in `out`."""
    rows, live, lanes = _tile(live_rows, ROWS, LANES)
    g = tl.load(gradient + rows * STRIDE + lanes, live & (lanes < STRIDE), 0.0)
    axes = tl.arange(0, 4)[None, :]
    at = out + _picked(rows, live, row_edges) * 4 + axes
    total = tl.load(at, live)
    for axis in tl.static_range(4):
        along = tl.sum(g * tl.load(weights + axis * STRIDE + lanes, lanes < STRIDE, 0.0), 1)
        total += tl.where(axes == axis, along[:, None], 0.0)
    tl.store(at, total, live)


@triton.jit
def _tile(live_rows, ROWS: tl.constexpr, LANES: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    follow_the_last_kernel()
    return rows.to(tl.int64), rows < tl.load(live_rows), tl.arange(0, LANES)[None, :]


@triton.jit
def _picked(rows, live, index):
    return rows if index is None else tl.load(index + rows, live, 0).to(tl.int64)


@triton.jit
def _mean(x, COUNT: tl.constexpr):
    return tl.div_rn(tl.sum(x, 1), COUNT * 1.0)[:, None]


@triton.jit
def _less(x, mean, lanes, WIDTH: tl.constexpr):
    return tl.where(lanes < WIDTH, x - mean, 0.0)


@triton.jit
def _normalized(x, lanes, epsilon, CENTRED: tl.constexpr, WIDTH: tl.constexpr):
    if CENTRED:
        x = _less(x, _mean(x, WIDTH), lanes, WIDTH)
    factor = inverse_rms(tl.sum(x * x, 1), WIDTH, epsilon)[:, None]
    return x * factor, factor
