"""PET's wiring over the ops, for every device and precision."""

from collections.abc import Sequence
from typing import Any

from tripet.model.network import Block, Layer, Mlp, Network, Readout
from tripet.ops.protocol import Ops, Rows


def run_network(network: Network, ops: Ops[Rows]) -> None:
    """Leave the network's share of each atom's energy with `ops`."""
    nodes: Any = None
    messages = ops.look_up(network.first_messages)
    for layer in network.layers:
        nodes, edges = transform(network, layer, ops, nodes, messages)
        if layer.combine:
            edges = messages = _mlp(layer.combine, ops, ops.pair_with_reverse(edges), add=(messages, edges))
        elif layer is not network.layers[-1]:
            messages = ops.average_with_reverse(messages, edges)
        if layer.readout:
            read_out(layer.readout, ops, nodes, edges)


def transform(network: Network, layer: Layer, ops: Ops[Rows], nodes: Rows, messages: Rows) -> tuple[Rows, Rows]:
    """One GNN layer up to the exchange along edges. In it, an atom needs only its own tokens."""
    if layer.node_table is not None:
        nodes = ops.look_up(layer.node_table)
    # The first messages are a table, folded into the first layer's bias.
    edges = _mlp(layer.compress, ops, None if layer is network.layers[0] else messages)
    for block in layer.blocks:
        nodes, edges = _block(block, ops, nodes, edges, network.hypers.num_heads)
    if network.conditioning is not None:
        nodes = ops.look_up(network.conditioning, add=nodes)
    return nodes, edges


def read_out(readout: Readout, ops: Ops[Rows], nodes: Rows, edges: Rows) -> None:
    node, edge = readout.node, readout.edge
    ops.read_out(_mlp(node.mlp, ops, nodes), node.projection, _mlp(edge.mlp, ops, edges), edge.projection)


def _block(block: Block, ops: Ops[Rows], nodes: Rows, edges: Rows, heads: int) -> tuple[Rows, Rows]:
    wide = block.wide_node
    tokens = ops.linear(nodes, wide.contraction) if wide else nodes
    node_values, edge_values = ops.attend(ops.linear(tokens, block.qkv), ops.linear(edges, block.qkv), heads)
    if block.post_norms:
        node_values = _update_tokens(block, ops, tokens, node_values)
    elif not wide:
        node_values = ops.linear(node_values, block.attention_output)
    if wide:
        nodes = ops.linear(node_values, wide.expansion, add=(nodes,))
        node_values = _mlp(wide.mlp, ops, nodes, add=(nodes,))
    return node_values, _update_tokens(block, ops, edges, edge_values)


def _update_tokens(block: Block, ops: Ops[Rows], tokens: Rows, attended: Rows) -> Rows:
    tokens = ops.linear(attended, block.attention_output, add=(tokens,))
    if block.post_norms:
        tokens = ops.normalize(tokens, block.post_norms[0])
    tokens = _mlp(block.mlp, ops, tokens, add=(tokens,))
    return ops.normalize(tokens, block.post_norms[1]) if block.post_norms else tokens


def _mlp(mlp: Mlp, ops: Ops[Rows], x: Rows | None, add: Sequence[Rows] = ()) -> Rows:
    return ops.linear(ops.linear(x, mlp.hidden), mlp.output, add)
