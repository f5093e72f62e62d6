"""Multiply rows by a split weight matrix, with whichever kernel suits the card."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tripet.host_memory import is_allocation_failure
from tripet.kernels.launch import Card, ceil_div, launch
from tripet.kernels.products import tiles
from tripet.kernels.products.epilogue import Epilogue, Form
from tripet.kernels.products.matrix import Matrix, pad_columns
from tripet.kernels.products.portable import portable_product
from tripet.numerics.precisions import K_BLOCK, PRECISIONS, Precision

_PLAIN = Form()


def split_matrix(weight: Tensor, precision: Precision, card: Card, terms: int | None = None) -> Matrix:
    """`terms` is how many of the columns are not padding."""
    terms = min(weight.shape[1] if terms is None else terms, tiles.block_depth(precision, card))
    return Matrix.of(weight, precision, card, truncation_loss(precision, card, terms))


def multiply(
    x: Tensor | None,
    matrix: Matrix,
    live_rows: Tensor,
    epilogue: Epilogue,
    form: Form = _PLAIN,
    norm: tuple[int, float] = (0, 0.0),
    expected_rows: int | None = None,
    starts_early: bool = False,
) -> None:
    """Fill the first `live_rows` rows of `epilogue.out` from x @ matrix.T.

    `norm` is the width and epsilon of the form's norm. Tiles are chosen for `expected_rows`. It may start early only if
    the last kernel wrote neither the matrix nor `live_rows`.
    """
    (_, width, depth), card, precision = matrix.parts.shape, matrix.card, matrix.precision
    rows, sections = len(epilogue.out if x is None else x), 1 + form.paired
    overlap_count = 0 if epilogue.overlaps is None else sections * epilogue.overlaps.shape[1]
    arguments = live_rows, width, depth, *norm, overlap_count, epilogue, form, precision
    options: dict[str, Any] = card.early_start if starts_early else {}
    tile = tile_for(matrix, form, expected_rows or rows)
    if isinstance(tile, tiles.HopperTile) and x is not None:
        from tripet.kernels.products.hopper import WORKER_ROWS, describe, hopper_product

        weights = describe(matrix.parts.flatten(0, 1), tile.piece, tile.depth)
        x = x[: rows - rows % 2].view(-1, depth) if form.paired else x
        operands = describe(x, WORKER_ROWS.value, tile.depth), weights, matrix.parts
        registers = 128 if tile.workers == 1 else None  # Lets two blocks share a multiprocessor.
        programs = tile.programs(rows, width, depth, card)
        launch(hopper_product, programs, *operands, *arguments, tile, maxnreg=registers, **options)
    else:
        assert isinstance(tile, tiles.PortableTile)
        programs = ceil_div(rows, tile.rows * sections) * (width // tile.columns)
        shape = tile.rows, tile.columns, tiles.block_depth(precision, card)
        options |= {"num_warps": tile.warps, "num_stages": tile.stages}
        launch(portable_product, programs, x, matrix.parts, *arguments, *shape, **options)


def tile_for(matrix: Matrix, form: Form, rows: int) -> tiles.HopperTile | tiles.PortableTile:
    (_, width, depth), card, precision = matrix.parts.shape, matrix.card, matrix.precision
    choose = tiles.hopper_tile if depth and tiles.uses_hopper_kernel(precision, card) else tiles.portable_tile
    return choose(rows, width, depth, form, precision, card)


@cache
def probed_card(device: torch.device) -> Card:
    """Gluon is experimental, so a release of Triton may lack it or change it. The portable kernel then serves."""
    card = Card.of(device)
    if card.capability != 90:
        return card
    with_gluon = replace(card, runs_gluon=True)
    try:
        return with_gluon if abs(_measured_loss(PRECISIONS["fp16x3"], with_gluon, K_BLOCK)) < 1e-5 else card
    except Exception as error:
        if is_allocation_failure(error):
            raise
        return card


def truncation_loss(precision: Precision, card: Card, terms: int) -> float:
    """The mean share by which this card's Tensor Cores shrink a sum of `terms` products, about 1e-7.

    They round toward zero, so the loss does not average out over a network's layers as other errors do. Weights are
    enlarged by it before they are split. It differs between cards, so it is measured, on fixed numbers.
    """
    if card.device.type == "cpu" or precision.parts == 1 or not terms:
        return 0.0
    return _measured_loss(precision, card, terms)


@cache
def _measured_loss(precision: Precision, card: Card, terms: int) -> float:
    # From NumPy, since torch refuses to draw random numbers within `vmap`.
    x, weight = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 512, terms), np.float32)).to(card.device)
    matrix, out = Matrix.of(weight.double(), precision, card, 0.0), x.new_empty(512, 512)
    multiply(pad_columns(x), matrix, x.new_full((1,), 512, dtype=torch.int32), Epilogue(out, matrix.units))
    exact = x.double() @ weight.double().T
    return (((exact - out) * exact).sum() / exact.square().sum()).item()
