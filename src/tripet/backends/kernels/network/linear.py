"""A `Linear` and its gradient, each as one product with all that its epilogue can take on."""

from typing import NamedTuple

from torch import Tensor

from tripet.backends.kernels.network.rows import RowSet, Slot
from tripet.backends.kernels.products.epilogue import Epilogue, Form
from tripet.backends.kernels.products.matrix import Matrix
from tripet.backends.kernels.products.multiply import multiply, tile_for


class Normed(NamedTuple):
    """What the gradient of a product's norm needs."""

    form: Form
    x: Tensor
    statistics: Tensor
    size: tuple[int, float]
    """The norm's width and epsilon."""


def multiply_rows(
    row_set: RowSet,
    x: Tensor | None,
    matrix: Matrix,
    epilogue: Epilogue,
    form: Form,
    norm: tuple[int, float] = (0, 0.0),
) -> None:
    with row_set.active():
        multiply(x, matrix, row_set.live_rows, epilogue, form, norm, row_set.expected_rows, row_set.starts_early)


def add_gradient(slot: Slot, row_set: RowSet, gradient: Tensor, matrix: Matrix) -> None:
    """Add gradient @ matrix.T to the slot, taken back through its activation."""
    out, form = row_set.empty(matrix.width * (1 if slot.gated_output is None else 2)), Form(slot.kind)
    if slot.normed_bias is not None:
        slot.overlaps = row_set.empty(matrix.width // tile_for(matrix, form, row_set.expected_rows).piece)
    epilogue = Epilogue(
        out,
        matrix.units,
        first_residual=slot.take_term(),
        saved=slot.saved,
        saved_bias=slot.normed_bias,
        gated_output=slot.gated_output,
        overlaps=slot.overlaps,
    )
    multiply_rows(row_set, gradient, matrix, epilogue, form)
    slot.terms.append(out)


def add_normed_gradient(
    slot: Slot, row_set: RowSet, gradient: Tensor, overlaps: Tensor | None, matrix: Matrix, normed: Normed
) -> None:
    """The same for a product that normalised its x."""
    assert overlaps is not None, "such a product feeds an activation or attention, whose gradient finds them"
    out, form = row_set.empty(matrix.width), Form("norm_gradient", normed.form.norm, normed.form.paired)
    epilogue = Epilogue(
        out,
        matrix.units,
        first_residual=slot.take_term(),
        overlaps=overlaps,
        norm_input=normed.x,
        norm_statistics=normed.statistics,
    )
    multiply_rows(row_set, gradient, matrix, epilogue, form, normed.size)
    slot.terms.append(out)
