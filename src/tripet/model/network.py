"""PET's weights after folding. Each `Prepared` is one `Linear`, in a backend's own form."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.ops.weights import AffineNorm, Attention, Embedding, Head, Mlp, Prepared

BACKBONE = "backbone"
"""The name, among those of the heads, for the features that they all start from: upstream's `feature` output."""


@dataclass(frozen=True)
class WideNode(Generic[Prepared]):
    """The layers that a block has for a node that is wider than an edge token."""

    contraction: Prepared
    expansion: Prepared | None
    """None under PreLN, where it is folded into attention's output layer for the nodes."""
    mlp: Mlp[Prepared] | None
    """None in the last block, if the MLP is folded into the heads."""
    lift: Prepared | None
    """If the node is kept in the few dimensions that it starts in, this maps it to all of d_node."""


@dataclass(frozen=True)
class Block(Generic[Prepared]):
    attention: Attention[Prepared]
    mlp: Mlp[Prepared]
    post_norms: tuple[AffineNorm, AffineNorm] | None
    """PostLN's two norms. Under PreLN they are folded into `attention` and `mlp`."""
    wide_node: WideNode[Prepared] | None


@dataclass(frozen=True)
class GnnLayer(Generic[Prepared]):
    node_embedding: Embedding | None
    """The table of nodes by element, in a layer where the nodes start afresh."""
    compress: Mlp[Prepared]
    blocks: tuple[Block[Prepared], ...]
    combine: Mlp[Prepared] | None
    """The feedforward featurizer's MLP over an edge and its reverse. The residual featurizer averages instead."""


@dataclass(frozen=True)
class Network(Generic[Prepared]):
    hypers: Hypers
    first_messages: Embedding
    conditioning: Embedding | None
    layers: tuple[GnnLayer[Prepared], ...]
    last_node_hidden: Prepared | None
    """The first layer of the last node MLP. Its second is folded into each head, since the heads are narrower."""
    heads: dict[str, tuple[Head[Prepared], ...]]
    """Each head's layers for each readout. The residual featurizer reads out after each layer, the other at the end."""
    last_layers: dict[str, Tensor]
    """For each head, the float64 matrix from an atom's pooled features, over all readouts, to its outputs."""
