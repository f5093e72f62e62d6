"""PET's wiring over the ops, for every device and precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from torch import Tensor

from tripet.model.network import Block, Layer, Mlp, Network
from tripet.ops.protocol import Ops, Prepared, Rows

BACKBONE = "backbone"
"""Stands beside the heads' names for what they all start from, which is upstream's `feature` output."""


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
    """With `pooled`, any readout adds to the energy and fills these heads' features, (atoms, readouts, features)."""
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
        return _mlp(combine, ops, ops.pair_with_reverse(given.edges, given.reverse), add=(messages, given.edges))
    return ops.average_with_reverse(messages, given.edges, given.reverse)


def _transform(
    network: Network[Prepared], layer: Layer[Prepared], ops: Ops[Rows, Prepared], nodes: Rows, messages: Rows | None
) -> tuple[Rows, Rows]:
    if layer.node_table is not None:
        nodes = ops.look_up(layer.node_table)
    edges = _mlp(layer.compress, ops, messages)  # The first layer's messages are folded into its bias.
    for block in layer.blocks:
        nodes, edges = _block(block, ops, nodes, edges, network.hypers.num_heads)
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
    last = network.last_node_mlp
    hidden = ops.linear(nodes, last.hidden) if last else nodes
    if BACKBONE in pooled:
        features = ops.linear(ops.detached(hidden), last.output, add=(ops.detached(nodes),)) if last else nodes
        ops.pool(pooled[BACKBONE][:, index], features, edges)
    for head in dict.fromkeys(["energy", *(head for head in pooled if head != BACKBONE)]):
        node, edge = network.readouts[head][index].node, network.readouts[head][index].edge
        of_nodes, of_hidden, of_edges = (x if head == "energy" else ops.detached(x) for x in (nodes, hidden, edges))
        bypass = [ops.linear(of_nodes, node.bypass)] if node.bypass else []
        node_features = ops.linear(ops.linear(of_hidden, node.mlp.hidden, bypass), node.mlp.output)
        edge_features = _mlp(edge.mlp, ops, of_edges)
        if node.projection and edge.projection:
            ops.read_out(node_features, node.projection, edge_features, edge.projection)
        if head in pooled:
            ops.pool(pooled[head][:, index], node_features, edge_features)


def _block(block: Block[Prepared], ops: Ops[Rows, Prepared], nodes: Rows, edges: Rows, heads: int) -> tuple[Rows, Rows]:
    wide = block.wide_node
    tokens = ops.linear(nodes, wide.contraction) if wide else nodes
    node_values, edge_values = ops.attend(ops.linear(tokens, block.qkv), ops.linear(edges, block.qkv), heads)
    if block.post_norms:
        node_values = _update_tokens(block, ops, tokens, node_values)
    elif not wide:
        node_values = ops.linear(node_values, block.attention_output)
    if wide:
        node_values = nodes = ops.linear(node_values, wide.expansion, add=(nodes,))
    if wide and wide.mlp:
        node_values = _mlp(wide.mlp, ops, nodes, add=(ops.linear(nodes, wide.lift) if wide.lift else nodes,))
    return node_values, _update_tokens(block, ops, edges, edge_values)


def _update_tokens(block: Block[Prepared], ops: Ops[Rows, Prepared], tokens: Rows, attended: Rows) -> Rows:
    tokens = ops.linear(attended, block.attention_output, add=(tokens,))
    if block.post_norms:
        tokens = ops.normalize(tokens, block.post_norms[0])
    tokens = _mlp(block.mlp, ops, tokens, add=(tokens,))
    return ops.normalize(tokens, block.post_norms[1]) if block.post_norms else tokens


def _mlp(mlp: Mlp[Prepared], ops: Ops[Rows, Prepared], x: Rows | None, add: Sequence[Rows] = ()) -> Rows:
    return ops.linear(ops.linear(x, mlp.hidden), mlp.output, add)
