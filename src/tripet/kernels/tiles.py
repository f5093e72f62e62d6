"""Tile shapes. They are fixed rules, since tuning at run time would cost start-up and repeatable bits."""

from dataclasses import dataclass

from tripet.kernels.launch import Card
from tripet.numerics.precisions import K_BLOCK, Precision


@dataclass(frozen=True)
class HopperTile:
    """64 rows for each worker, by `pieces` pieces of `piece` columns."""

    workers: int
    piece: int
    pieces: int
    x_stages: int
    weight_stages: int

    @property
    def columns(self) -> int:
        return self.piece * self.pieces

    def programs(self, rows: int, width: int, depth: int, card: Card) -> int:
        column_tiles, slots = width // self.columns, card.multiprocessors * 2 // self.workers
        if depth // K_BLOCK * self.pieces <= self.weight_stages and slots % column_tiles <= slots // 16:
            slots -= slots % column_tiles  # Each program then keeps to one column tile, and loads its weights once.
        return min(slots, -(-rows // (64 * self.workers)) * column_tiles)


@dataclass(frozen=True)
class PortableTile:
    rows: int
    columns: int
    warps: int
    stages: int


def block_depth(precision: Precision) -> int:
    """Terms per Tensor Core sum. The wider formats take fewer, to fit shared memory."""
    return 64 if precision.part_format == "fp16" else 32


def hopper_tile(rows: int, width: int, depth: int, step: str, card: Card) -> HopperTile:
    waves = rows * width / (128 * 128 * card.multiprocessors)
    if width % 128 or waves < 0.4:
        return HopperTile(workers=1, piece=64, pieces=1, x_stages=3, weight_stages=3)
    if waves < 6:
        return HopperTile(workers=1, piece=128, pieces=1, x_stages=2, weight_stages=2)
    # The wide tile moves the least through L2, but leaves too few registers for a heavy epilogue.
    if width % 256 or step == "gated_gradient" or width * depth <= 256 * 256 or waves < 12:
        return HopperTile(workers=2, piece=128, pieces=1, x_stages=3, weight_stages=4)
    return HopperTile(workers=2, piece=128, pieces=2, x_stages=2, weight_stages=5)


def portable_tile(rows: int, width: int, card: Card, precision: Precision) -> PortableTile:
    if width % 128 or rows * width < 128 * 128 * card.multiprocessors // 2:
        return PortableTile(rows=64, columns=64, warps=4, stages=3)
    if card.capability == 90:
        return PortableTile(rows=128, columns=128, warps=8, stages=3)
    return PortableTile(rows=64, columns=128, warps=4, stages=2)


@dataclass(frozen=True)
class AttentionTile:
    """An atom with up to `whole` tokens is one tile. A larger one is cut into `queries` by `keys`."""

    whole: int
    queries: int
    keys: int
    warps: int
    registers: int | None = None


def attention_tiles(head_lanes: int, expected_tokens: int, precision: Precision) -> tuple[AttentionTile, AttentionTile]:
    """For the forward and the backward pass."""
    if head_lanes > 32:
        return AttentionTile(64, 64, 64, 4, 168 if head_lanes == 64 else None), AttentionTile(64, 64, 64, 4)
    if expected_tokens <= 16:
        return AttentionTile(16, 16, 16, 1), AttentionTile(16, 16, 32, 1)
    if expected_tokens <= 28:
        return AttentionTile(32, 16, 16, 1), AttentionTile(32, 16, 32, 1)
    return AttentionTile(0, 16, 16, 1, 128), AttentionTile(0, 16, 32, 1)


def rowwise_tile(lanes: int) -> tuple[int, int]:
    """Rows and warps. One warp needs no shared memory to sum a row."""
    return max(1, 512 // lanes), max(1, lanes // 512)
