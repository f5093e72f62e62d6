"""Run the network forward and backward: over all atoms at once, or part by part."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tripet.model.network import Network
from tripet.model.wiring import Tokens, pass_messages, run_stage, stage_count
from tripet.ops.domain import Domain
from tripet.ops.protocol import EdgeSet, Ops, Part

_Recording = tuple[Ops[Any, Any], Tokens[Any], Tokens[Any]]
"""One stage of one part, ready to be differentiated: its ops, inputs and outputs."""


def run_forward(network: Network[Any], ops: Ops[Any, Any], pooled: Mapping[str, Tensor]) -> None:
    tokens: list[Tokens[Any]] = [Tokens()]  # Popping leaves the stage the only reference, so it can free them.
    for stage in range(stage_count(network)):
        tokens.append(run_stage(network, stage, ops, tokens.pop(), pooled))


def run_whole(network: Network[Any], edge_set: EdgeSet, pooled: Mapping[str, Tensor], gradients: bool) -> None:
    with torch.set_grad_enabled(gradients):
        ops = edge_set.ops()
        run_forward(network, ops, pooled)
    if gradients:
        ops.backward([], [])


def run_stages_alone(network: Network[Any], edge_set: EdgeSet, pooled: Mapping[str, Tensor], gradients: bool) -> None:
    """Run each stage on its own, as `PartwisePass` does, but on stand-in inputs. This serves to measure memory."""
    kept: Tokens[Tensor] = Tokens()
    for stage in range(stage_count(network)):
        with torch.set_grad_enabled(gradients):
            ops = edge_set.ops()
            given = {name: ops.input(x.clone(), name != "nodes") for name, x in vars(kept).items() if x is not None}
            made = run_stage(network, stage, ops, Tokens(**given), pooled)
        outputs = {name: rows for name, rows in vars(made).items() if rows is not None}
        kept = Tokens(**{name: ops.output(rows) for name, rows in outputs.items()})
        kept = replace(kept, reverse=kept.edges)
        if gradients:
            ops.backward([(rows, torch.zeros_like(ops.output(rows))) for rows in outputs.values()], [*given.values()])
        del ops, given, made, outputs


def edge_rows(edge_set: EdgeSet, domain: Domain | None) -> int:
    return len(edge_set.reverse) + (domain.copies if domain else 0)


class PartwisePass:
    """A pass over one range of atoms at a time. Between stages it keeps only the tokens, in one edge array a layer.

    Unless told to `keep` activations, the backward pass recomputes each stage of each part. It rebuilds the messages
    from the edge tokens too, since keeping them would nearly double the memory.
    """

    def __init__(
        self,
        network: Network[Any],
        edge_set: EdgeSet,
        parts: list[Part],
        domain: Domain | None,
        pooled: Mapping[str, Tensor],
    ) -> None:
        self._network, self._edge_set, self._parts, self._domain, self._pooled = (
            network,
            edge_set,
            parts,
            domain,
            pooled,
        )
        self._rows = edge_rows(edge_set, domain)
        self._last = stage_count(network) - 1
        self._edges: list[Tensor] = []
        self._nodes: dict[tuple[int, int], Tensor | None] = {}
        self._messages: dict[int, Tensor | None] = {}
        self._kept: dict[tuple[int, int], _Recording] = {}

    def run(self, gradients: bool, keep: bool) -> None:
        for stage in range(self._last):
            self._forward(stage, record=gradients and keep, read_out=keep or not gradients)
        if gradients:
            self._backward()
        else:
            for index in range(len(self._parts)):
                self._stage(self._last, index, self._messages.pop(index, None), record=False, read_out=True)

    def _forward(self, stage: int, record: bool, read_out: bool) -> None:
        tokens = self._edge_set.new_edge_rows(self._rows)
        for index, part in enumerate(self._parts):
            ops, inputs, outputs = self._stage(stage, index, self._messages.pop(index, None), record, read_out)
            tokens[part.edges] = ops.output(outputs.edges)
            self._nodes[stage + 1, index], self._messages[index] = (
                None if rows is None else ops.output(rows) for rows in (outputs.nodes, outputs.messages)
            )
            if record:
                self._kept[stage, index] = ops, inputs, outputs
            del ops, inputs, outputs  # Frees this part's activations before the next part makes its own.
        if self._domain:
            self._domain.fill_copies(tokens)
        self._edges.append(tokens)

    def _backward(self) -> None:
        later = None
        carried: dict[int, tuple[Tensor | None, Tensor | None]] = {}
        for stage in range(self._last, -1, -1):
            earlier = self._edge_set.new_edge_rows(self._rows if stage else 0)
            for index, part in enumerate(self._parts):
                of_edges = None if later is None else later[part.edges]
                gradients = self._differentiate(stage, index, (*carried.pop(index, (None, None)), of_edges))
                carried[index] = gradients.nodes, gradients.messages
                if gradients.edges is not None:
                    earlier[part.edges] += gradients.edges
                if gradients.reverse is not None:
                    earlier[self._edge_set.reverse[part.edges]] += gradients.reverse
                del of_edges, gradients
            if stage:
                if self._domain:
                    self._domain.return_gradients(earlier)
                self._edges.pop()
            later = earlier

    def _differentiate(self, stage: int, index: int, incoming: tuple[Tensor | None, ...]) -> Tokens[Tensor]:
        """The gradients of a stage's inputs, from those of its nodes, messages and edges."""
        if (stage, index) in self._kept:
            ops, inputs, outputs = self._kept.pop((stage, index))
        else:
            messages = self._messages.pop(index, None) if stage == self._last else self._rebuilt_messages(stage, index)
            ops, inputs, outputs = self._stage(stage, index, messages, record=True, read_out=True)
        self._nodes.pop((stage, index), None)
        pairs = zip((outputs.nodes, outputs.messages, outputs.edges), incoming, strict=True)
        seeds = [(rows, gradient) for rows, gradient in pairs if rows is not None and gradient is not None]
        given = {name: rows for name, rows in vars(inputs).items() if rows is not None}
        return Tokens(**dict(zip(given, ops.backward(seeds, list(given.values())), strict=True)))

    def _rebuilt_messages(self, stage: int, index: int) -> Tensor | None:
        """Recompute the messages that `stage` takes, from the stored edge tokens of the layers before it."""
        messages = None
        with torch.no_grad():
            for layer in range(stage - 1):
                ops = self._edge_set.ops(self._parts[index])
                tokens = self._inputs(ops, layer + 1, self._parts[index], None, messages)
                messages = ops.output(pass_messages(self._network, layer, ops, tokens))
        return messages

    def _stage(self, stage: int, index: int, messages: Tensor | None, record: bool, read_out: bool) -> _Recording:
        part = self._parts[index]
        pooled = {head: features[part.atoms] for head, features in self._pooled.items()} if read_out else None
        with torch.set_grad_enabled(record):
            ops = self._edge_set.ops(part)
            inputs = self._inputs(ops, stage, part, self._nodes.get((stage, index)), messages)
            return ops, inputs, run_stage(self._network, stage, ops, inputs, pooled)

    def _inputs(
        self, ops: Ops[Any, Any], stage: int, part: Part, nodes: Tensor | None, messages: Tensor | None
    ) -> Tokens[Any]:
        if not stage:
            return Tokens()
        tokens = self._edges[stage - 1]
        return Tokens(
            nodes=None if nodes is None else ops.input(nodes, of_edges=False),
            messages=None if messages is None else ops.input(messages, of_edges=True),
            edges=ops.input(tokens[part.edges], of_edges=True),
            reverse=ops.input(tokens[self._edge_set.reverse[part.edges]], of_edges=True),
        )
