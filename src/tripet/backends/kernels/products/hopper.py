"""x @ weight.T with an epilogue, on Hopper's Tensor Cores, in Gluon.

A persistent block has feeder warps, which stream tiles into rings in shared memory, and one or two workers of four
warps and 64 rows each. Workers share the weights but do not run in lockstep, so one splits its x, or runs its
epilogue, while the Tensor Cores serve the other. Weights that fit their ring stay there for all of a block's tiles.

Weights are stored with their rows and columns shuffled (see `matrix.py`), so that each thread's
values are adjacent in x and in the output, and move 16 bytes at a time.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tripet.backends.kernels.dot import split_rows, sum_bands
from tripet.backends.kernels.primitives import count_of, follow_the_last_kernel, prefetch
from tripet.backends.kernels.products.epilogue import (
    HALF_RUN,
    Window,
    finish,
    finish_pair,
    norm_factors,
    row_terms,
    shifted,
)
from tripet.backends.kernels.products.repair import has_non_finite, repair_stored

WORKER_ROWS = gl.constexpr(64)

_MOST_LINES = gl.constexpr(2**17)
"""The most cache lines of weights to prefetch: 16 MiB, which leaves most of L2 to the activations."""

# Both were renamed after Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


_SWIZZLED = {size: gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * size, rank=2) for size in (2, 4)}


class _Sizes(NamedTuple):
    tile_count: Any
    column_tiles: Any
    blocks: Any
    """The number of blocks along the depth."""
    resident: Any
    """Whether the weights stay in their ring for all of a block's tiles."""
    row_count: Any
    """The number of rows, or of pairs if the product is paired."""
    width: Any
    depth: Any
    norm_width: Any
    norm_epsilon: Any
    overlap_count: Any


class _Ring(NamedTuple):
    tiles: Any
    full: Any
    free: Any


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks take as long as a launch. Arrays here are aligned, and the driver refuses any other."""


def describe(values: Tensor, rows: int, depth: int, tile: list[int]) -> TensorDescriptor:
    """A descriptor of contiguous `values`, seen as a matrix of this shape."""
    return _Descriptor(values, [rows, depth], [depth, 1], tile, _SWIZZLED[values.element_size()])


@gluon.jit(do_not_specialize=["live_rows", "norm_width", "overlap_count"])
def hopper_product(
    x,
    weight,
    weight_values,
    live_rows,
    width,
    depth,
    norm_width,
    norm_epsilon,
    overlap_count,
    epilogue,
    F: gl.constexpr,
    P: gl.constexpr,
    TILE: gl.constexpr,
):
    """`x` and `weight` are descriptors; `weight` is (parts * width, depth), its largest parts first.

    Nothing waits for the last kernel until it must, so the weights are on their way by the time that x is ready.
    """
    WORKERS: gl.constexpr = TILE.workers
    weights = _ring(weight, TILE.weight_stages, P.parts, WORKERS)
    first = _ring(x, TILE.x_stages, TILE.sections, 1)
    row_count = count_of(live_rows) // TILE.sections
    column_tiles, blocks = width // TILE.columns, depth // (TILE.depth * TILE.sections)
    resident = (blocks * TILE.sums <= TILE.weight_stages) & (gl.num_programs(0) % column_tiles == 0)
    tile_count = gl.cdiv(row_count, WORKERS * WORKER_ROWS) * column_tiles
    sizes = _Sizes(
        tile_count, column_tiles, blocks, resident, row_count, width, depth, norm_width, norm_epsilon, overlap_count
    )
    if WORKERS == 1:
        gl.warp_specialize(
            [
                (_work, (first, weights, sizes, epilogue, 0, F, P, TILE)),
                (_feed_x, (x, first, sizes, epilogue, 0, F, TILE)),
                (_feed_weights, (weight, weight_values, weights, sizes, epilogue, P, TILE)),
            ],
            [1, 1],
            [24, 24],
        )
    else:
        second = _ring(x, TILE.x_stages, TILE.sections, 1)
        gl.warp_specialize(
            [
                (_work, (first, weights, sizes, epilogue, 0, F, P, TILE)),
                (_work, (second, weights, sizes, epilogue, 1, F, P, TILE)),
                (_feed_x, (x, first, sizes, epilogue, 0, F, TILE)),
                (_feed_x, (x, second, sizes, epilogue, 1, F, TILE)),
                (_feed_weights, (weight, weight_values, weights, sizes, epilogue, P, TILE)),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )


@gluon.jit
def _ring(source, STAGES: gl.constexpr, TILES: gl.constexpr, READERS: gl.constexpr):
    """Buffers for TILES tiles a stage, with a barrier that says a stage is full and one that says it is free."""
    shape: gl.constexpr = source.block_type.shape
    tiles = gl.allocate_shared_memory(source.dtype, [STAGES * TILES, shape[0], shape[1]], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=READERS)
    return _Ring(tiles, full, free)


@gluon.jit
def _await(barriers, turn, FIRST_LAP_OPEN: gl.constexpr):
    """Wait for the stage that `turn` uses, and return it."""
    STAGES: gl.constexpr = barriers.shape[0]
    turn = turn.to(gl.uint32)
    stage = (turn % STAGES).to(gl.int32)
    mbarrier.wait(barriers.index(stage), (turn // STAGES + FIRST_LAP_OPEN).to(gl.int32) & 1)
    return stage


@gluon.jit
def _corner(tile, sizes, WORKER: gl.constexpr, TILE: gl.constexpr):
    """A worker's first row and column."""
    return (tile // sizes.column_tiles * TILE.workers + WORKER) * WORKER_ROWS, tile % sizes.column_tiles * TILE.columns


@gluon.jit
def _feed_x(x, ring, sizes, e, WORKER: gl.constexpr, F: gl.constexpr, TILE: gl.constexpr):
    SECTIONS: gl.constexpr = TILE.sections
    follow_the_last_kernel()
    turn = 0
    for tile in range(gl.program_id(0), sizes.tile_count, gl.num_programs(0)):
        row, first_column = _corner(tile, sizes, WORKER, TILE)
        for block in range(sizes.blocks):
            stage = _await(ring.free, turn, 1)
            mbarrier.expect(ring.full.index(stage), SECTIONS * x.block_type.nbytes)
            for section in gl.static_range(SECTIONS):
                corner = [row, (section * sizes.blocks + block) * TILE.depth]
                _load_tile(x, corner, ring.full.index(stage), ring.tiles.index(stage * SECTIONS + section))
            turn += 1
        # What the tile's epilogue will read comes into L2 while its products are still running.
        rows = gl.minimum(row + gl.arange(0, WORKER_ROWS, gl.BlockedLayout([1], [32], [1], [0])), sizes.row_count - 1)
        if F.kind == "norm_gradient":
            prefetch(e.norm_statistics + 2 * rows)
            prefetch(e.overlaps + rows.to(gl.int64) * sizes.overlap_count)
        for section in range(SECTIONS):
            at = (rows * SECTIONS + section).to(gl.int64) * sizes.width + first_column
            _prefetch_rows(e.norm_input, at, TILE.columns)
            _prefetch_rows(e.first_residual, at, TILE.columns)
            _prefetch_rows(e.second_residual, at, TILE.columns)
            _prefetch_rows(e.gated_output, at, TILE.columns)
            if F.kind == "silu_gradient" or F.kind == "gated_gradient":
                _prefetch_rows(e.saved, at, TILE.columns)


@gluon.jit
def _prefetch_rows(array, at, COLUMNS: gl.constexpr):
    if array is not None:
        for column in range(0, COLUMNS, 32):
            prefetch(array + at + column)


@gluon.jit
def _prefetch_share(values, count):
    """Prefetch this block's share of the weights into L2. Otherwise every block would wait for each tile in turn."""
    LINE: gl.constexpr = 1024 // values.dtype.element_ty.primitive_bitwidth
    lines = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    for first in range(gl.program_id(0) * 32, gl.minimum(count // LINE, _MOST_LINES), gl.num_programs(0) * 32):
        prefetch(values + gl.minimum((first + lines) * LINE, count - 1))


@gluon.jit
def _feed_weights(weight, values, ring, sizes, e, P: gl.constexpr, TILE: gl.constexpr):
    _prefetch_share(values, P.parts * sizes.width * sizes.depth)
    _prefetch_share(e.column_units, sizes.width)
    if e.bias is not None:
        _prefetch_share(e.bias, sizes.width)
    turn = 0
    last = gl.where(sizes.resident, gl.minimum(sizes.tile_count, gl.num_programs(0)), sizes.tile_count)
    for tile in range(gl.program_id(0), last, gl.num_programs(0)):
        first_column = tile % sizes.column_tiles * TILE.columns
        for block in range(sizes.blocks):
            for index in range(TILE.sums):
                column = first_column + index % TILE.pieces * TILE.piece
                inner = (index // TILE.pieces * sizes.blocks + block) * TILE.depth
                stage = _await(ring.free, turn, 1)
                mbarrier.expect(ring.full.index(stage), P.parts * weight.block_type.nbytes)
                for part in gl.static_range(gl.constexpr(P.parts)):
                    corner = [part * sizes.width + column, inner]
                    _load_tile(weight, corner, ring.full.index(stage), ring.tiles.index(stage * P.parts + part))
                turn += 1


@gluon.constexpr_function
def _accumulator_layout(columns, part_bytes):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 32 // part_bytes])


@gluon.constexpr_function
def _line_layout(columns):
    """Eight lanes cover a whole cache line of a row. It is one exchange between lanes from the accumulator's."""
    registers = [[0, 1], [0, 2], [1, 0], [8, 0]] + ([[0, 32]] if columns == 64 else [])
    lanes = [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _work(xs, weights, sizes, epilogue, WORKER: gl.constexpr, F: gl.constexpr, P: gl.constexpr, TILE: gl.constexpr):
    HALF: gl.constexpr = _line_layout(TILE.piece // 2)
    follow_the_last_kernel()
    turn = 0
    for tile in range(gl.program_id(0), sizes.tile_count, gl.num_programs(0)):
        totals, moments, turn = _sum_blocks(xs, weights, sizes, turn, F, P, TILE)
        first_row, first_column = _corner(tile, sizes, WORKER, TILE)
        if F.normalizes:
            x_rows = first_row + gl.arange(0, WORKER_ROWS, moments[0].type.layout)
            to_save = (x_rows < sizes.row_count) & (first_column == 0)
            factors = norm_factors(*moments, x_rows, to_save, epilogue, sizes.norm_width, sizes.norm_epsilon, F)
            totals = [total * factors[:, None] for total in totals]
        rows = first_row + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, HALF))[:, None]
        live, offsets = rows < sizes.row_count, gl.arange(0, TILE.piece // 2, gl.SliceLayout(0, HALF))[None, :]
        window = Window(rows, live, first_column, offsets, sizes.width)
        terms = row_terms(window, epilogue, sizes.norm_width, sizes.overlap_count, F)
        if epilogue.operands is not None:
            needs_repair = has_non_finite(totals[0] + totals[TILE.pieces - 1])
        if F.paired:
            finish_pair(_halves(totals[0], HALF), _halves(totals[1], HALF), window, terms, epilogue, F)
        else:
            for piece in gl.static_range(gl.constexpr(TILE.pieces)):
                place = Window(rows, live, first_column + piece * TILE.piece, offsets, sizes.width)
                finish(_halves(totals[piece], HALF), place, terms, epilogue, F)
        if epilogue.operands is not None:  # noqa: SIM102
            if needs_repair:
                repair_stored(window, TILE.columns, epilogue)


@gluon.jit
def _sum_blocks(xs, weights, sizes, turn, F: gl.constexpr, P: gl.constexpr, TILE: gl.constexpr):
    """The product for each piece or section, each row's shift, sum and sum of squares, and the rings' next turn."""
    SUMS: gl.constexpr = TILE.sums
    MMA: gl.constexpr = _accumulator_layout(TILE.piece, P.part_bytes)
    totals = ()
    for _ in gl.static_range(SUMS):
        totals = totals + (gl.full((WORKER_ROWS, TILE.piece), 0.0, gl.float32, MMA),)
    zeros = gl.full((WORKER_ROWS,), 0.0, gl.float32, gl.SliceLayout(1, MMA))
    moments = zeros, zeros, zeros
    for block in range(sizes.blocks):
        x_stage = _await(xs.full, turn, 0)
        added = ()
        for index in gl.static_range(SUMS):
            if index < TILE.sections:
                parts, units, moments = _split_x(xs.tiles, x_stage, block, index, moments, F, P, MMA)
            stage = _await(weights.full, gl.where(sizes.resident, block, turn) * SUMS + index, 0)
            product = _start_product(parts, weights.tiles, stage, P, MMA)
            if index == TILE.sections - 1:
                # Only now has every warp surely read its x: a barrier alone does not wait for loads in flight.
                _barrier()
                mbarrier.arrive(xs.free.index(x_stage))
            product = hopper.warpgroup_mma_wait(0, deps=(product,) + parts)[0]
            _barrier()
            mbarrier.arrive(weights.free.index(stage), pred=not sizes.resident)
            added = added + (_add_now(product, units, totals[index]),)
        totals = added
        turn += 1
    return totals, moments, turn


@gluon.jit
def _split_x(tiles, stage, index, SECTION: gl.constexpr, moments, F: gl.constexpr, P: gl.constexpr, MMA: gl.constexpr):
    """Split the block with this index. A pair's sections are the sum and the difference of its two tiles."""
    shifts, sums, squares = moments
    DEPTH: gl.constexpr = tiles.shape[2]
    RUN: gl.constexpr = 4 // P.part_bytes
    block = tiles.index(2 * stage if F.paired else stage).load(gl.DotOperandLayout(0, MMA, 8))
    if F.paired:
        other = tiles.index(2 * stage + 1).load(gl.DotOperandLayout(0, MMA, 8))
        block = block - other if SECTION == 1 else block + other
    if F.normalizes and F.norm == "layer" and SECTION == 0:
        inner = gl.arange(0, DEPTH, gl.SliceLayout(0, block.type.layout))[None, :]
        given = gl.convert_layout(shifts, gl.SliceLayout(1, block.type.layout), assert_trivial=True)
        block, found = shifted(block, given, index * DEPTH, inner, F)
        shifts = gl.convert_layout(found, sums.type.layout, assert_trivial=True)
        sums += gl.convert_layout(gl.sum(block, 1), sums.type.layout, assert_trivial=True)
    block = block.reshape(WORKER_ROWS, DEPTH // 32, 4, 8 // RUN, RUN).permute(0, 1, 3, 2, 4).reshape(WORKER_ROWS, DEPTH)
    block = gl.convert_layout(block, gl.DotOperandLayout(0, MMA, RUN), assert_trivial=True)
    if F.normalizes:
        squares += gl.convert_layout(gl.sum(block * block, 1), sums.type.layout, assert_trivial=True)
    parts, units = split_rows(block, P)
    if P.part_format == "fp16":
        units = gl.convert_layout(units.reshape(WORKER_ROWS), sums.type.layout)[:, None]
    return parts, units, (shifts, sums, squares)


@gluon.jit
def _start_product(parts, tiles, stage, P: gl.constexpr, MMA: gl.constexpr):
    weight_parts = ()
    for part in gl.static_range(gl.constexpr(P.parts)):
        weight_parts = weight_parts + (tiles.index(stage * P.parts + part).permute((1, 0)),)
    blank = gl.full((WORKER_ROWS, tiles.shape[1]), 0.0, gl.float32, MMA)
    return sum_bands(parts, weight_parts, blank, P, _multiply_add, _settle)


@gluon.jit
def _multiply_add(a, b, total, IS_FIRST: gl.constexpr, P: gl.constexpr):
    return hopper.warpgroup_mma(a, b, total, use_acc=not IS_FIRST, is_async=True)


@gluon.jit
def _settle(total):
    return hopper.warpgroup_mma_wait(0, deps=(total,))


@gluon.jit
def _add_now(product, units, total):
    """product * units + total. Left to itself, the compiler delays this, and runs out of registers for the products."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [product, units, total], gl.float32, False, 1
    )


@gluon.jit
def _halves(total, HALF: gl.constexpr):
    """Undo the shuffle of the columns, and part them as the epilogue expects."""
    PIECE: gl.constexpr = total.shape[1]
    columns = total.reshape(WORKER_ROWS, PIECE // 64, 2, HALF_RUN // 16, 2, 4, 2).permute(0, 1, 3, 5, 4, 6, 2)
    left, right = columns.reshape(WORKER_ROWS, PIECE // 2, 2).split()
    return gl.convert_layout(left, HALF), gl.convert_layout(right, HALF)
