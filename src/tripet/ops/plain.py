"""The operations in plain torch: the CPU path, the float64 reference, and the check on the kernels' gradients."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tripet.numerics.emulation import product
from tripet.numerics.precisions import Precision
from tripet.ops.edges import Edges
from tripet.ops.indexing import gather, sum_into
from tripet.ops.protocol import LAYER_NORM_EPSILON, Key, Norm, Weights

_ACTIVATIONS = {"none": lambda x: x, "silu": functional.silu, "gated": functional.glu}


def storage_dtype(precision: Precision) -> torch.dtype:
    return torch.float64 if precision.name == "fp64" else torch.float32


def prepare(weights: Weights, precision: Precision, device: torch.device) -> Weights:
    values = {field.name: getattr(weights, field.name) for field in fields(weights)}
    tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    moved: dict[str, Any] = {name: value.to(device, storage_dtype(precision)) for name, value in tensors.items()}
    return replace(weights, **moved)


class PlainOps:
    """See `Ops` for what each method means. The readouts add up in `energies`."""

    def __init__(self, edges: Edges, element_rows: Tensor, condition_rows: Tensor, precision: Precision) -> None:
        self._edges, self._precision, self._atoms = edges, precision, len(element_rows)
        self._geometry = edges.geometry.to(storage_dtype(precision))
        self._keys: dict[Key, Tensor] = {
            "element": element_rows,
            "neighbor_element": element_rows[edges.neighbors],
            "condition": condition_rows,
        }
        self._groups = _TokenGroups(edges, self._atoms, storage_dtype(precision))
        self.energies = edges.geometry.new_zeros(self._atoms)

    def look_up(self, table: Any, add: Tensor | None = None) -> Tensor:
        rows = gather(table.rows, self._keys[table.key])
        return rows if add is None else rows + add

    def linear(self, x: Tensor | None, weights: Any, add: Sequence[Tensor] = ()) -> Tensor:
        bias = weights.bias
        if weights.geometry is not None:
            bias = torch.addmm(gather(bias, self._keys["neighbor_element"]), self._geometry, weights.geometry.T)
        if x is None:
            return _ACTIVATIONS[weights.activation](bias)
        if weights.norm:
            x = _normalized(x, weights.norm)
        y = _ACTIVATIONS[weights.activation](product(x, weights.weight.T, self._precision).add_(bias))
        for residual in add:
            y += residual
        return y

    def normalize(self, x: Tensor, weights: Any) -> Tensor:
        return torch.addcmul(weights.bias, _normalized(x, weights.norm), weights.gain)

    def attend(self, nodes: Tensor, edges: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        width = nodes.shape[1] // 3
        outputs = []
        for tokens, log_weights in self._groups.split(torch.cat([nodes, edges])):
            query, key, value = tokens.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            logits = product(query, key.mT, self._precision) + log_weights[:, None, None, :]
            outputs.append(product(logits.softmax(-1), value, self._precision).transpose(1, 2).reshape(-1, width))
        node_outputs, edge_outputs = self._groups.join(outputs).split([len(nodes), len(edges)])
        return node_outputs, edge_outputs

    def pair_with_reverse(self, edges: Tensor) -> Tensor:
        pairs = torch.cat([edges, _permute(edges, self._edges.reverse, self._edges.reverse)], dim=1)
        return _normalized(pairs, Norm(centred=True, epsilon=LAYER_NORM_EPSILON))

    def average_with_reverse(self, messages: Tensor, edges: Tensor) -> Tensor:
        return (messages + _permute(edges, self._edges.reverse, self._edges.reverse)) / 2

    def read_out(self, nodes: Tensor, node_weights: Any, edges: Tensor, edge_weights: Any) -> None:
        per_node = (nodes @ node_weights.weight).double() + node_weights.bias
        per_edge = ((edges @ edge_weights.weight).double() + edge_weights.bias) * self._edges.log_weights.exp()
        self.energies = self.energies + per_node + sum_into(self._atoms, self._edges.centres, per_edge)


class _TokenGroups:
    """Atoms grouped by their number of tokens, so that attention is a few dense products with no padding."""

    def __init__(self, edges: Edges, atoms: int, dtype: torch.dtype) -> None:
        owners = torch.cat([torch.arange(atoms, device=edges.centres.device), edges.centres])
        counts = torch.bincount(owners)
        self._order = (counts[owners] * atoms + owners).argsort(stable=True)
        self._inverse = self._order.argsort()
        lengths, members = counts.unique(return_counts=True)
        self._shapes = list(zip(members.tolist(), lengths.tolist(), strict=True))
        self._log_weights = self._grouped(functional.pad(edges.log_weights.to(dtype), (atoms, 0)))

    def split(self, tokens: Tensor) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self._grouped(tokens), self._log_weights, strict=True))

    def join(self, groups: list[Tensor]) -> Tensor:
        return _permute(torch.cat(groups), self._inverse, self._order)

    def _grouped(self, rows: Tensor) -> list[Tensor]:
        groups = _permute(rows, self._order, self._inverse).split([atoms * length for atoms, length in self._shapes])
        return [group.unflatten(0, shape) for group, shape in zip(groups, self._shapes, strict=True)]


class _Permutation(torch.autograd.Function):
    """A gather whose gradient is another gather, where autograd would zero an array and scatter into it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None


_permute = _Permutation.apply


def _normalized(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        return functional.layer_norm(x, x.shape[1:], eps=norm.epsilon)
    return functional.rms_norm(x, x.shape[1:], eps=norm.epsilon)
