"""Tile shapes for attention and the row-wise kernels."""

from dataclasses import dataclass

from tripet.numerics.precisions import Precision


@dataclass(frozen=True)
class AttentionTile:
    """An atom with up to `whole` tokens is one tile. A larger one is cut into `queries` by `keys`."""

    whole: int
    queries: int
    keys: int
    warps: int
    registers: int | None = None


def attention_tiles(
    head_lanes: int, expected_tokens: int, precision: Precision, is_hopper: bool
) -> tuple[AttentionTile, AttentionTile]:
    """The tiles of the forward and backward passes. Capping registers lets more programs run, to hide their loads."""
    if precision.part_format != "fp16":
        # These formats take more registers for each value, so only small tiles fit in registers.
        tile = AttentionTile(0, 16, 16, max(1, head_lanes // 32))
        return tile, tile
    if head_lanes == 128 and is_hopper:  # Many other cards lack the shared memory.
        return AttentionTile(64, 64, 64, 4), AttentionTile(64, 64, 64, 8)
    if head_lanes > 64:
        return AttentionTile(0, 32, 32, 4), AttentionTile(0, 32, 32, 4)
    if head_lanes == 64:
        return AttentionTile(64, 64, 64, 4, 128), AttentionTile(64, 64, 64, 4)
    if expected_tokens <= 16:
        return AttentionTile(16, 16, 16, 1, 4 * head_lanes), AttentionTile(16, 16, 16, 1, 6 * head_lanes)
    if expected_tokens <= 28:
        return AttentionTile(32, 16, 16, 1, 168), AttentionTile(32, 32, 32, 2, 128)
    return AttentionTile(0, 16, 16, 1, 96), AttentionTile(0, 16, 32, 1)


def rowwise_tile(lanes: int) -> tuple[int, int]:
    """The rows and warps of a program. One warp sums a row without shared memory; smaller programs start too slowly."""
    return max(1, 1024 // lanes), max(1, lanes // 512)
