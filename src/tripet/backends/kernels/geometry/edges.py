"""Select the network's edges from the near pairs, find each edge's reverse, and lay the two side by side."""

import triton
import triton.language as tl

from tripet.backends.kernels.geometry.arrays import (
    BLOCK,
    CUTOFF_WIDTH,
    EDGE_COUNT,
    MOST_CANDIDATES,
    near_range,
    packed_places,
    pair_vectors,
)
from tripet.backends.kernels.geometry.cutoffs import log_cutoff_weight


@triton.jit
def count_edges(listed, near, counts):
    """Count each atom's edges, and in the second half of `counts` its pairs' rows. A pair belongs to its later atom."""
    atom = tl.program_id(0)
    start, end = near_range(listed, near, atom)
    kept, rows = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for first in range(start, end, BLOCK):
        _, neighbors, _, margins = _margins(listed, near, atom, first, end)
        kept += (margins > 0).to(tl.int32)
        rows += tl.where(margins > 0, (neighbors < atom).to(tl.int32) + (neighbors <= atom).to(tl.int32), 0)
    tl.store(counts + atom, tl.sum(kept, 0))
    tl.store(counts + tl.num_programs(0) + atom, tl.sum(rows, 0))


@triton.jit(do_not_specialize=["capacity"])
def fill_edges(listed, near, edges, live_rows, ends, demand, capacity, FUNCTION: tl.constexpr):
    """Write the edges. `ends` is the running sum of the counts. If it passes `capacity`, no atom gets an edge."""
    atom = tl.program_id(0)
    count = tl.load(ends + tl.num_programs(0) - 1)
    # If the candidates overflowed, the step will be taken again, so the network is not run on any edges.
    fits = (count <= capacity) & (tl.load(demand + MOST_CANDIDATES) == 0)
    free = tl.load(ends + atom - 1, fits & (atom > 0), 0)
    tl.store(edges.starts + atom, free)
    start, end = near_range(listed, near, atom)
    width = tl.load(listed.settings + CUTOFF_WIDTH)
    for first in range(start, tl.where(fits, end, start), BLOCK):
        candidates, _, distances, margins = _margins(listed, near, atom, first, end)
        keep = margins > 0
        places, free = packed_places(keep, free)
        neighbors, x, y, z = pair_vectors(listed, atom, candidates, keep)
        log_weights, slopes = log_cutoff_weight(tl.where(keep, margins / width, 1.0), FUNCTION)
        tl.store(edges.centres + places, atom, keep)
        tl.store(edges.neighbors + places, neighbors, keep)
        tl.store(edges.neighbor_elements + places, tl.load(listed.element_rows + neighbors), keep)
        tl.store(edges.log_weights + places, log_weights, keep)
        tl.store(edges.log_weight_slopes + places, slopes / width, keep)
        geometry = edges.geometry + 4 * places.to(tl.int64)
        tl.store(geometry, x, keep)
        tl.store(geometry + 1, y, keep)
        tl.store(geometry + 2, z, keep)
        tl.store(geometry + 3, distances, keep)
    if atom == tl.num_programs(0) - 1:
        tl.store(edges.starts + atom + 1, free)
        tl.store(live_rows, free)
        tl.store(demand + EDGE_COUNT, tl.maximum(count, tl.load(demand + EDGE_COUNT)), ~fits)


@triton.jit(do_not_specialize=["atoms"])
def pair_edges(edges, order, ends, live_rows, atoms):
    """Find each edge's reverse, and give the two adjacent rows. A reversed pair's images come in the opposite order."""
    own = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = own < tl.load(live_rows)
    centres, neighbors = tl.load(edges.centres + own, live, 0), tl.load(edges.neighbors + own, live, 0)
    image = own - _first_edge_to(edges, centres, neighbors)
    other = _first_edge_to(edges, neighbors, centres + 1) - 1 - image
    tl.store(edges.reverse + own, other, live)
    # Of a pair's two edges, the one to an earlier atom leads, as do half of those to an atom's own images.
    leads = tl.where(centres == neighbors, own < other, neighbors < centres)
    owners, leaders = tl.maximum(centres, neighbors), tl.where(leads, own, other)
    first_rows = tl.load(ends + atoms + owners - 1) - tl.load(ends + atoms - 1)
    rows = first_rows + 2 * (leaders - tl.load(edges.starts + owners)) + tl.where(leads, 0, 1)
    tl.store(order.edge_rows + own, rows, live)
    tl.store(order.row_edges + rows, own, live)
    tl.store(order.neighbor_elements + rows, tl.load(edges.neighbor_elements + own, live), live)
    axes = tl.arange(0, 4)[None, :]
    geometry = tl.load(edges.geometry + 4 * own.to(tl.int64)[:, None] + axes, live[:, None])
    tl.store(order.geometry + 4 * rows.to(tl.int64)[:, None] + axes, geometry, live[:, None])


@triton.jit
def _margins(listed, near, atom, first, end):
    """A block of near pairs: their candidates, neighbours, distances, and how far inside their radius they lie."""
    places = first + tl.arange(0, BLOCK)
    candidates = tl.load(near.candidates + places, places < end, 0)
    distances = tl.load(near.distances + places, places < end, float("inf"))
    neighbors = tl.load(listed.neighbors + candidates, places < end, 0)
    return (
        candidates,
        neighbors,
        distances,
        (tl.load(near.radii + neighbors) + tl.load(near.radii + atom)) / 2 - distances,
    )


@triton.jit
def _first_edge_to(edges, centres, neighbors):
    """A binary search for each centre's first edge whose neighbour is not below the one given."""
    low, high = tl.load(edges.starts + centres), tl.load(edges.starts + centres + 1)
    longest = tl.max(high - low, 0)
    while longest > 0:
        middle = low + (high - low) // 2
        before = (low < high) & (tl.load(edges.neighbors + middle, low < high, 0) < neighbors)
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
        longest //= 2
    return low
