"""PET's wiring over the ops, for every device and precision."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

from torch import Tensor

from tripet.model.network import Block, GnnLayer, Network
from tripet.ops.protocol import Ops, Rows
from tripet.ops.weights import Prepared


@dataclass(frozen=True)
class Tokens(Generic[Rows]):
    """What passes from one stage to the next. Only `reverse`, the reversed edges' tokens, comes from other atoms."""

    nodes: Any = None
    messages: Rows | None = None
    edges: Any = None
    reverse: Rows | None = None


def stage_count(network: Network[Prepared]) -> int:
    """A stage is a GNN layer with the exchange along edges before it. The feedforward featurizer ends with one more."""
    return len(network.layers) + (network.hypers.featurizer_type == "feedforward")


def run_stage(
    network: Network[Prepared],
    stage: int,
    ops: Ops[Rows, Prepared],
    given: Tokens[Rows],
    pooled: Mapping[str, Tensor] | None,
) -> Tokens[Rows]:
    """Run one stage. Unless `pooled` is None, a readout adds to the energy, and fills those heads' features."""
    messages = pass_messages(network, stage - 1, ops, given) if stage else None
    nodes = given.nodes
    del given
    if stage == len(network.layers):
        _read_out(network, 0, ops, nodes, messages, pooled)
        return Tokens()
    nodes, edges = _transform(network, network.layers[stage], ops, nodes, messages)
    if network.layers[stage].combine:
        return Tokens(nodes, messages, edges)
    _read_out(network, stage, ops, nodes, edges, pooled)
    return Tokens(None, messages, edges)


def pass_messages(network: Network[Prepared], layer: int, ops: Ops[Rows, Prepared], given: Tokens[Rows]) -> Rows:
    """The messages after a layer, from those before it and its edge tokens."""
    messages = ops.look_up(network.first_messages) if given.messages is None else given.messages
    if combine := network.layers[layer].combine:
        return ops.combine(messages, given.edges, given.reverse, combine)
    return ops.average_with_reverse(messages, given.edges, given.reverse)


def _transform(
    network: Network[Prepared], layer: GnnLayer[Prepared], ops: Ops[Rows, Prepared], nodes: Rows, messages: Rows | None
) -> tuple[Rows, Rows]:
    if layer.node_embedding is not None:
        nodes = ops.look_up(layer.node_embedding)
    edges = ops.mlp(messages, layer.compress)  # The first layer has no messages: they are folded into its bias.
    for block in layer.blocks:
        nodes, edges = _block(block, ops, nodes, edges)
    if network.conditioning is not None:
        nodes = ops.look_up(network.conditioning, add=nodes)
    return nodes, edges


def _read_out(
    network: Network[Prepared],
    index: int,
    ops: Ops[Rows, Prepared],
    nodes: Rows,
    edges: Any,
    pooled: Mapping[str, Tensor] | None,
) -> None:
    if pooled is None:
        return
    wanted = [
        (heads[index], pooled[name][:, index] if name in pooled else None)
        for name, heads in network.heads.items()
        if name in pooled or heads[index].projections
    ]
    ops.read_out(nodes, edges, network.last_node_hidden, wanted)


def _block(block: Block[Prepared], ops: Ops[Rows, Prepared], nodes: Rows, edges: Rows) -> tuple[Rows, Rows]:
    wide = block.wide_node
    tokens = ops.linear(nodes, wide.contraction) if wide else nodes
    if block.post_norms:
        tokens, edges = ops.attention(tokens, edges, block.attention, [tokens])
        tokens = _feed_forward(block, ops, tokens)
        nodes = ops.linear(tokens, wide.expansion, [nodes]) if wide and wide.expansion else tokens
    else:
        nodes, edges = ops.attention(tokens, edges, block.attention, [nodes] if wide else [])
    if wide and wide.mlp:
        nodes = ops.mlp(nodes, wide.mlp, [ops.linear(nodes, wide.lift) if wide.lift else nodes])
    return nodes, _feed_forward(block, ops, edges)


def _feed_forward(block: Block[Prepared], ops: Ops[Rows, Prepared], tokens: Rows) -> Rows:
    if block.post_norms:
        tokens = ops.normalize(tokens, block.post_norms[0])
    tokens = ops.mlp(tokens, block.mlp, [tokens])
    return ops.normalize(tokens, block.post_norms[1]) if block.post_norms else tokens
