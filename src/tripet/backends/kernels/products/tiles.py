"""Tile shapes. They are fixed rules, since tuning at run time would cost start-up and repeatable bits."""

from dataclasses import dataclass

from tripet.backends.kernels.launch import Card, ceil_div
from tripet.backends.kernels.products.epilogue import Form
from tripet.numerics.precisions import K_BLOCK, Precision

_HOPPER_BYTES_PER_WORKER = 112 * 1024

# These are in waves: the number of times that a product's 128 x 128 tiles would fill the card.
_NARROW_WAVES = 0.4
"""Below this, most multiprocessors would be idle unless tiles are as small as they can be."""
_PAIRED_NARROW_WAVES = 2
"""The same limit for a paired product, whose next larger tile needs two workers."""
_SHARED_WAVES = 3
"""From here on, two workers share a block's weights. That halves the traffic through L2, but doubles the last wave."""
_WIDE_WAVES = 4
"""From here on, a tile has twice the width, which splits each x half as often."""


@dataclass(frozen=True)
class HopperTile:
    """64 rows for each worker, by `pieces` pieces of `piece` columns. A paired product has two `sections` of x."""

    workers: int
    piece: int
    pieces: int
    depth: int
    x_stages: int
    weight_stages: int
    sections: int

    @property
    def sums(self) -> int:
        """The number of separate accumulators that a worker keeps."""
        return self.pieces * self.sections

    @property
    def columns(self) -> int:
        return self.piece * self.pieces

    def programs(self, rows: int, width: int, depth: int, card: Card) -> int:
        column_tiles, slots = width // self.columns, card.multiprocessors * 2 // self.workers
        if depth // self.depth * self.pieces <= self.weight_stages and slots % column_tiles <= slots // 16:
            slots -= slots % column_tiles  # Each program then keeps to one column tile, and loads its weights once.
        return min(slots, ceil_div(rows, 64 * self.workers * self.sections) * column_tiles)


@dataclass(frozen=True)
class PortableTile:
    rows: int
    columns: int
    warps: int
    stages: int

    @property
    def piece(self) -> int:
        return self.columns


def uses_hopper_kernel(precision: Precision, card: Card) -> bool:
    return card.runs_gluon and not precision.is_native


def block_depth(precision: Precision, card: Card) -> int:
    """Terms per Tensor Core sum. The larger formats take fewer, to fit shared memory."""
    is_small = precision.part_bytes == 2 and (precision.parts < 3 or uses_hopper_kernel(precision, card))
    return K_BLOCK if is_small else K_BLOCK // 2


def hopper_tile(rows: int, width: int, depth: int, form: Form, precision: Precision, card: Card) -> HopperTile:
    waves, has_room = _waves(rows, width, card), precision.parts < 3
    # The widest tile moves the least through L2, but leaves too few registers for a heavy epilogue.
    is_heavy = form.gradient and form.activation != "none"
    # Weights of up to 256 KiB stay in shared memory with the narrower tile, which is then as fast.
    is_wide = has_room and width % 256 == 0 and not is_heavy and width * depth * precision.part_bytes > 2 * 256 * 256
    if form.paired:
        # Two sections of x leave one worker too little shared memory for the weights of 128 columns.
        is_narrow = width % 128 or waves < _PAIRED_NARROW_WAVES
        workers, piece = (2, 64) if not has_room else (1, 64) if is_narrow else (2, 128)
        pieces, x_stages = 1, 2
    elif width % 128 or leaves_card_idle(rows, width, card) or (not has_room and waves < _SHARED_WAVES):
        workers, piece, pieces, x_stages = 1, 64, 1, 3 if has_room else 2
    elif waves < _SHARED_WAVES:
        workers, piece, pieces, x_stages = 1, 128, 1, 2
    elif waves < _WIDE_WAVES or not is_wide:
        workers, piece, pieces, x_stages = 2, 128, 1, 2
    else:
        workers, piece, pieces, x_stages = 2, 128, 2, 2
    return fitted_tile(workers, piece, pieces, x_stages, form, precision, card)


def fitted_tile(
    workers: int, piece: int, pieces: int, x_stages: int, form: Form, precision: Precision, card: Card
) -> HopperTile:
    """The weights' ring takes the shared memory that x's leaves."""
    block, sections = block_depth(precision, card), 1 + form.paired
    room = _HOPPER_BYTES_PER_WORKER * workers - (workers == 1) * 1024 - workers * x_stages * sections * 64 * block * 4
    weight_stages = room // (precision.parts * precision.part_bytes * piece * block)
    return HopperTile(workers, piece, pieces, block, x_stages, weight_stages, sections)


def portable_tile(rows: int, width: int, depth: int, form: Form, precision: Precision, card: Card) -> PortableTile:
    if form.paired:
        return PortableTile(rows=64, columns=64, warps=4, stages=2)
    if width % 128 or _waves(rows, width, card) < 0.5:
        return PortableTile(rows=64, columns=64, warps=4, stages=3)
    return PortableTile(rows=64, columns=128, warps=4, stages=2)


def leaves_card_idle(rows: int, width: int, card: Card) -> bool:
    return _waves(rows, width, card) < _NARROW_WAVES


def _waves(rows: int, width: int, card: Card) -> float:
    return rows * width / (128 * 128 * card.multiprocessors)
