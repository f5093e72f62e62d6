"""The sub-blocks of `Ops`, layer by layer, for the backends that fuse nothing across layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic

from torch import Tensor

from tripet.ops.protocol import Rows
from tripet.ops.weights import Attention, Head, Mlp, Prepared, Projection


class LayerwiseOps(ABC, Generic[Rows, Prepared]):
    """See `Ops` for what each public method means."""

    @abstractmethod
    def linear(self, x: Rows | None, weights: Prepared, add: Sequence[Rows] = ()) -> Rows:
        """Any `Linear`. The rows in `add` are added before its activation."""

    @abstractmethod
    def _attend(self, nodes: Rows, edges: Rows, heads: int) -> tuple[Rows, Rows]:
        """Attention's weighted values for the nodes and the edges, from rows that hold Q, K and V."""

    @abstractmethod
    def _paired(self, edges: Rows, reverse: Rows | None) -> Any:
        """Each edge beside its reverse, under a LayerNorm, in the form that `linear` takes."""

    @abstractmethod
    def _project(self, nodes: Rows, edges: Rows, projections: tuple[Projection, Projection]) -> None: ...

    @abstractmethod
    def _pool(self, out: Tensor, nodes: Rows, edges: Rows) -> None: ...

    @abstractmethod
    def _detached(self, rows: Rows) -> Rows:
        """The same rows, for a use that takes no part in the gradient."""

    def backward_by_weights(self) -> list[tuple[Tensor, Tensor]]:
        raise NotImplementedError("this backend is for inference only")

    def mlp(self, x: Rows | None, weights: Mlp[Prepared], add: Sequence[Rows] = ()) -> Rows:
        return self.linear(self.linear(x, weights.hidden), weights.output, add)

    def combine(self, messages: Rows, edges: Rows, reverse: Rows | None, weights: Mlp[Prepared]) -> Rows:
        return self.mlp(self._paired(edges, reverse), weights, (messages, edges))

    def attention(
        self, nodes: Rows, edges: Rows, weights: Attention[Prepared], add_to_nodes: Sequence[Rows]
    ) -> tuple[Rows, Rows]:
        values = self._attend(self.linear(nodes, weights.qkv), self.linear(edges, weights.qkv), weights.heads)
        nodes = self.linear(values[0], weights.node_output, add_to_nodes)
        return nodes, self.linear(values[1], weights.edge_output, [edges])

    def read_out(
        self, nodes: Rows, edges: Rows, shared: Prepared | None, heads: Sequence[tuple[Head[Prepared], Tensor | None]]
    ) -> None:
        inputs = nodes, self.linear(nodes, shared) if shared else nodes, edges
        for head, pooled in heads:
            given, of_nodes, of_edges = inputs if head.projections else map(self._detached, inputs)
            add = [self.linear(given, head.bypass) if head.bypass else given] if shared else []
            for layer in head.node_layers:
                of_nodes, add = self.linear(of_nodes, layer, add), []
            for layer in head.edge_layers:
                of_edges = self.linear(of_edges, layer)
            if head.projections:
                self._project(of_nodes, of_edges, head.projections)
            if pooled is not None:
                self._pool(pooled, of_nodes, of_edges)
