"""Multiply rows by a split weight matrix, with whichever kernel suits the card."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tripet.backends.kernels.launch import Card, ceil_div, launch
from tripet.backends.kernels.products import tiles
from tripet.backends.kernels.products.epilogue import Epilogue, Form
from tripet.backends.kernels.products.matrix import Empty, Matrix, pad_columns
from tripet.backends.kernels.products.portable import portable_product
from tripet.host_memory import is_allocation_failure
from tripet.numerics.precisions import K_BLOCK, PRECISIONS, Precision

_PLAIN = Form()


def split_matrix(
    weight: Tensor, precision: Precision, card: Card, terms: int, empty: Empty, variant: Hashable = None
) -> Matrix:
    """`terms` is how many of the columns are not padding."""
    return Matrix.of(weight, precision, card, truncation_loss(precision, card, terms), empty, variant)


def multiply(
    x: Tensor | None,
    matrix: Matrix,
    live_rows: Tensor | int,
    epilogue: Epilogue,
    form: Form = _PLAIN,
    norm: tuple[int, float] = (0, 0.0),
    expected_rows: int | None = None,
    starts_early: bool = False,
    variant: Hashable = None,
) -> None:
    """Fill the first `live_rows` rows of `epilogue.out` from x @ matrix.T.

    `norm` is the width and epsilon of the form's norm. Tiles are chosen for `expected_rows`. It may start early only if
    the last kernel wrote neither the matrix nor `live_rows`. A `variant` (see `launch`) need not cover the tile.
    """
    (parts, width, depth), out = matrix.parts.shape, epilogue.out
    rows, sections = out.numel() // out.shape[-1], 1 + form.paired
    overlap_count = 0 if epilogue.overlaps is None else sections * epilogue.overlaps.shape[1]
    arguments = live_rows, width, depth, *norm, overlap_count, epilogue, form, matrix.precision
    tile, programs = _tiling(rows, expected_rows or rows, width, depth, form, matrix.precision, matrix.card)
    options: dict[str, Any] = matrix.card.early_start if starts_early else {}
    options["variant"] = variant and (variant, tile)
    if isinstance(tile, tiles.HopperTile):
        hopper = _hopper()
        x_tiles = hopper.describe(x, rows // sections, depth, [hopper.WORKER_ROWS.value, tile.depth])
        weight_tiles = hopper.describe(matrix.parts, parts * width, depth, [tile.piece, tile.depth])
        options["maxnreg"] = 128 if tile.workers == 1 else None  # Lets two blocks share a multiprocessor.
        launch(hopper.hopper_product, programs, x_tiles, weight_tiles, matrix.parts, *arguments, tile, **options)
    else:
        shape = tile.rows, tile.columns, tiles.block_depth(matrix.precision, matrix.card)
        options |= {"num_warps": tile.warps, "num_stages": tile.stages}
        launch(portable_product, programs, x, matrix.parts, *arguments, *shape, **options)


def tile_for(matrix: Matrix, form: Form, rows: int) -> tiles.HopperTile | tiles.PortableTile:
    return _tiling(rows, rows, *matrix.parts.shape[1:], form, matrix.precision, matrix.card)[0]


@lru_cache(4096)
def _tiling(
    rows: int, expected_rows: int, width: int, depth: int, form: Form, precision: Precision, card: Card
) -> tuple[tiles.HopperTile | tiles.PortableTile, int]:
    """Choose the tile, and how many programs to launch."""
    if depth and tiles.uses_hopper_kernel(precision, card):
        tile = tiles.hopper_tile(expected_rows, width, depth, form, precision, card)
        return tile, tile.programs(rows, width, depth, card)
    portable = tiles.portable_tile(expected_rows, width, depth, form, precision, card)
    return portable, ceil_div(rows, portable.rows * (1 + form.paired)) * (width // portable.columns)


@cache
def _hopper() -> Any:
    """Imported on first use, since Triton may lack Gluon."""
    return import_module("tripet.backends.kernels.products.hopper")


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


@lru_cache(4096)
def truncation_loss(precision: Precision, card: Card, terms: int) -> float:
    """The mean share by which this card's Tensor Cores shrink a sum of `terms` products, about 1e-7.

    They round toward zero, so the loss does not average out over a network's layers as other errors do. Weights are
    enlarged by it before they are split. It differs between cards, so it is measured, on fixed numbers.
    """
    if card.device.type == "cpu" or precision.parts == 1 or not terms:
        return 0.0
    return _measured_loss(precision, card, min(terms, tiles.block_depth(precision, card)))


@cache
def _measured_loss(precision: Precision, card: Card, terms: int) -> float:
    # From NumPy, since torch refuses to draw random numbers within `vmap`.
    x, weight = torch.from_numpy(np.random.default_rng(0).standard_normal((2, 512, terms), np.float32)).to(card.device)
    matrix, out = Matrix.of(weight.double(), precision, card, 0.0, x.new_empty), x.new_empty(512, 512)
    multiply(pad_columns(x), matrix, x.new_full((1,), 512, dtype=torch.int32), Epilogue(out, matrix.units))
    exact = x.double() @ weight.double().T
    return (((exact - out) * exact).sum() / exact.square().sum()).item()
