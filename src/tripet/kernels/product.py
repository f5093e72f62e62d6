"""Split a weight matrix once, and multiply rows by it with whichever kernel suits the card."""

from dataclasses import dataclass
from functools import cache

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from tripet.kernels import tiles
from tripet.kernels.epilogue import Epilogue
from tripet.kernels.launch import Card, is_rehearsal, launch
from tripet.kernels.product_portable import portable_product
from tripet.numerics.precisions import K_BLOCK, Precision
from tripet.numerics.splitting import fp16_unit, stored_parts


@dataclass(frozen=True)
class Matrix:
    """A weight matrix, padded and split: (parts, width, depth), each of its rows in a unit of its own."""

    parts: Tensor
    units: Tensor
    precision: Precision
    card: Card

    @property
    def width(self) -> int:
        return self.parts.shape[1]


def padded(width: int) -> int:
    """Rows are stored with zeros up to a whole number of K blocks, so that no kernel masks its columns."""
    return triton.cdiv(width, K_BLOCK) * K_BLOCK


def pad_columns(x: Tensor) -> Tensor:
    return pad(x, (0, padded(x.shape[-1]) - x.shape[-1])) if x.shape[-1] % K_BLOCK else x


def split_matrix(weight: Tensor, precision: Precision, card: Card, terms: int | None = None) -> Matrix:
    """`terms` is how many of the columns are not padding."""
    terms = min(weight.shape[1] if terms is None else terms, tiles.block_depth(precision))
    return _split(weight.double() * (1 + truncation_loss(precision, card, terms)), precision, card)


def multiply(
    x: Tensor | None,
    matrix: Matrix,
    live_rows: Tensor,
    epilogue: Epilogue,
    step: str = "none",
    rms: tuple[int, float] | None = None,
    expected_rows: int | None = None,
) -> None:
    """Fill the first `live_rows` rows of `epilogue.out` from x @ matrix.T.

    `rms` is the width and epsilon of an RMSNorm on x. Tiles are chosen for `expected_rows`.
    """
    (rows, _), (_, width, depth), card = epilogue.out.shape, matrix.parts.shape, matrix.card
    arguments = live_rows, width, depth, *(rms or (0, 0.0)), epilogue, step, rms is not None, matrix.precision
    if x is not None and _uses_hopper_kernel(matrix.precision, card):
        from tripet.kernels.product_hopper import WORKER_ROWS, describe, hopper_product

        plan = tiles.hopper_tile(expected_rows or rows, width, depth, step, card)
        operands = describe(x, WORKER_ROWS.value), describe(matrix.parts.flatten(0, 1), plan.piece)
        registers = 128 if plan.workers == 1 else None  # Lets two blocks share a multiprocessor.
        launch(hopper_product, plan.programs(rows, width, depth, card), *operands, *arguments, plan, maxnreg=registers)
    else:
        tile = tiles.portable_tile(expected_rows or rows, width, card, matrix.precision)
        count = triton.cdiv(rows, tile.rows) * (width // tile.columns)
        shape = tile.rows, tile.columns, tiles.block_depth(matrix.precision)
        launch(
            portable_product, count, x, matrix.parts, *arguments, *shape, num_warps=tile.warps, num_stages=tile.stages
        )


@cache
def truncation_loss(precision: Precision, card: Card, terms: int) -> float:
    """The mean share by which this card's Tensor Cores shrink a sum of `terms` products, about 1e-7.

    They round toward zero, so the loss does not average out over a network's layers as other errors do. Weights are
    enlarged by it before they are split. It differs between cards, so it is measured, on fixed numbers.
    """
    if card.device.type == "cpu" or precision.parts == 1 or not terms:
        return 0.0
    assert not is_rehearsal(), "weights are split before the first launch"
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 512, terms, generator=generator, dtype=torch.float32, device="cpu").to(card.device)
    matrix, out = _split(weight.double(), precision, card), x.new_empty(512, 512)
    multiply(pad_columns(x), matrix, x.new_full((1,), 512, dtype=torch.int32), Epilogue(out, matrix.units))
    exact = x.double() @ weight.double().T
    return (((exact - out) * exact).sum() / exact.square().sum()).item()


def _split(weight: Tensor, precision: Precision, card: Card) -> Matrix:
    weight = pad(pad_columns(weight), (0, 0, 0, padded(len(weight)) - len(weight)))
    units = weight.new_ones(len(weight), dtype=torch.float32)
    if precision.part_format == "fp16" and weight.numel():
        units = fp16_unit(weight.abs().amax(dim=1))
    scaled = weight / units[:, None]
    parts = scaled.float()[None] if precision.is_native else torch.stack(stored_parts(scaled, precision))
    if _uses_hopper_kernel(precision, card):
        from tripet.kernels.product_hopper import shuffle

        parts = shuffle(parts)
    return Matrix(parts.contiguous(), units, precision, card)


def _uses_hopper_kernel(precision: Precision, card: Card) -> bool:
    return card.capability == 90 and precision.part_format == "fp16"
