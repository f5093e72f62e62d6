"""A `Linear` as one product with its norm, residuals and activation, and its gradient as one more."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from tripet.backends.kernels.geometry.arrays import NetworkTotals, RowOrder
from tripet.backends.kernels.network import rowwise
from tripet.backends.kernels.network.launchers import by_row
from tripet.backends.kernels.network.rows import FusedRows, GradientTerms, RowSet
from tripet.backends.kernels.network.weight_gradient import Inputs, weight_gradient
from tripet.backends.kernels.network.weights import FusedLinear
from tripet.backends.kernels.products.epilogue import Epilogue, Form
from tripet.backends.kernels.products.matrix import Matrix, padded
from tripet.backends.kernels.products.multiply import multiply, tile_for


class PassContext(NamedTuple):
    """What all the layers of one forward and backward pass have in common."""

    order: RowOrder
    totals: NetworkTotals
    by_geometry: bool
    """Whether a backward pass to the geometry will follow."""
    weight_gradients: list[tuple[Tensor, Tensor]] | None
    """If a backward pass to the weights will follow, the list in which it puts each weight beside its gradient."""

    def trains(self, *weights: Tensor | None) -> bool:
        return self.weight_gradients is not None and any(x is not None and x.requires_grad for x in weights)

    def add_gradient(self, weight: Any, gradient: Tensor) -> None:
        if self.weight_gradients is not None and self.trains(weight):
            self.weight_gradients.append((weight, gradient))


@dataclass(frozen=True)
class LinearRecord:
    """What a layer saves for its gradient, and where that gradient goes."""

    weights: FusedLinear
    row_set: RowSet
    form: Form
    source: "GradientTerms | LinearRecord"
    """The terms of the input's gradient, or the record of the layer whose activation gave the input."""
    residuals: list[list[Tensor]]
    x: Tensor | None
    norm_statistics: Tensor | None
    sigmoid_argument: Tensor | None
    gated_output: Tensor | None

    def backward(self, context: PassContext, gradient: Tensor, overlaps: Tensor | None = None) -> None:
        """`gradient` is the one before the activation. A norm's gradient also needs `overlaps`; see `Epilogue`."""
        weights, row_set, source = self.weights, self.row_set, self.source
        for terms in self.residuals:
            terms.append(gradient)
        if context.trains(*weights.tensors):
            self._find_weight_gradients(context, gradient)
        if weights.geometry is not None and context.by_geometry:
            inputs = gradient, weights.geometry, context.order.row_edges
            by_row(rowwise.geometry_backward, row_set, gradient, context.totals.geometry_gradients, *inputs)
        if source is None:
            return
        matrix = weights.matrices[self.form.paired].backward
        if isinstance(source, LinearRecord):
            return source.backward(context, *source._back_through_activation(gradient, matrix))
        epilogue = Epilogue(row_set.empty(matrix.width), matrix.units, first_residual=source.pop() if source else None)
        form, norm = Form(), (0, 0.0)
        if self.form.norm:
            form, norm = Form(norm=self.form.norm, paired=self.form.paired, gradient=True), weights.norm_size
            epilogue = epilogue._replace(overlaps=overlaps, norm_input=self.x, norm_statistics=self.norm_statistics)
        _multiply(row_set, gradient, matrix, epilogue, form, norm)
        source.append(epilogue.out)

    def _find_weight_gradients(self, context: PassContext, gradient: Tensor) -> None:
        weights, (matrix, _, weight) = self.weights, self.weights.matrices[self.form.paired]
        if self.x is not None:
            inputs, width = Inputs(self.x, self.norm_statistics), matrix.parts.shape[2]
            of_weight, of_bias = weight_gradient(self.row_set, gradient, inputs, width, self.form, matrix.precision)
            context.add_gradient(weight, of_weight)
        if weights.geometry is not None:
            inputs, width = (
                Inputs(keys=context.order.neighbor_elements, geometry=context.order.geometry),
                len(weights.bias),
            )
            found, _ = weight_gradient(self.row_set, gradient, inputs, width + 4, Form(), matrix.precision)
            of_bias, of_geometry = found.T.split([width, 4])
            context.add_gradient(weights.geometry, of_geometry)
        context.add_gradient(weights.bias, of_bias)

    def _back_through_activation(self, later: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor | None]:
        """Run the next layer's backward product, whose epilogue differentiates this layer's activation."""
        row_set, form = self.row_set, Form(self.form.activation, gradient=True)
        out = row_set.empty(matrix.width * (1 if self.gated_output is None else 2))
        epilogue = Epilogue(out, matrix.units, saved=self.sigmoid_argument, gated_output=self.gated_output)
        if self.form.norm and self.source is not None:
            pieces = matrix.width // tile_for(matrix, form, row_set.expected_rows).piece
            epilogue = epilogue._replace(saved_bias=self.weights.bias, overlaps=row_set.empty(pieces))
        _multiply(row_set, later, matrix, epilogue, form)
        return out, epilogue.overlaps


class LinearOutput(NamedTuple):
    """Rows inside a sub-block. Their gradient goes straight to the layer that made them."""

    data: Tensor | None
    row_set: RowSet
    source: GradientTerms | LinearRecord
    """None if no gradient is wanted."""


def run_linear(
    context: PassContext, x: FusedRows | LinearOutput, weights: FusedLinear, add: list[FusedRows], paired: bool = False
) -> LinearOutput:
    """A `paired` layer takes each edge beside its reverse, which is the row next to it."""
    row_set, form, matrix = x.row_set, replace(weights.form, paired=paired), weights.matrices[paired].forward
    source, residuals = x.source, [rows.source for rows in add if rows.source is not None]
    trains = context.trains(*weights.tensors)
    records = source is not None or bool(residuals) or trains or (context.by_geometry and weights.geometry is not None)
    out = row_set.empty(padded(weights.outputs))
    saved = row_set.empty(out.shape[1]) if records and form.activation != "none" else None
    statistics = row_set.empty(2) if records and form.norm else None
    first, second = [*(rows.data for rows in add), None, None][:2]
    epilogue = Epilogue(out, matrix.units, weights.bias, first, second, saved, statistics)
    if weights.geometry is not None:
        elements, geometry, *_ = context.order
        epilogue = epilogue._replace(neighbor_elements=elements, geometry=geometry, geometry_weights=weights.geometry)
    _multiply(row_set, x.data, matrix, epilogue, form, weights.norm_size)
    saves = x.data if form.norm or trains else None, statistics, saved, out if form.activation == "gated" else None
    return LinearOutput(
        out, row_set, LinearRecord(weights, row_set, form, source, residuals, *saves) if records else None
    )


def _multiply(
    row_set: RowSet,
    x: Tensor | None,
    matrix: Matrix,
    epilogue: Epilogue,
    form: Form,
    norm: tuple[int, float] = (0, 0.0),
) -> None:
    with row_set.active():
        multiply(x, matrix, row_set.live_rows, epilogue, form, norm, row_set.expected_rows, row_set.starts_early)
