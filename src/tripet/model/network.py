"""PET's weights after folding. Each `Prepared` is one `Linear`, in a backend's own form."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.ops.weights import AffineNorm, Attention, Embedding, Head, Mlp, Prepared

BACKBONE = "backbone"
"""Stands beside the heads' names for what they all start from, which is upstream's `feature` output."""


@dataclass(frozen=True)
class WideNode(Generic[Prepared]):
    """What a block does for a node that is wider than a token."""

    contraction: Prepared
    expansion: Prepared | None
    """None under PreLN, where it is folded into attention's output layer for the nodes."""
    mlp: Mlp[Prepared] | None
    """None in the last block, if the MLP is folded into the heads."""
    lift: Prepared | None
    """From the few coordinates that a node starts in, to all of d_node."""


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
    """Where the nodes start afresh."""
    compress: Mlp[Prepared]
    blocks: tuple[Block[Prepared], ...]
    combine: Mlp[Prepared] | None
    """The feedforward featurizer's. The residual featurizer averages."""


@dataclass(frozen=True)
class Network(Generic[Prepared]):
    hypers: Hypers
    first_messages: Embedding
    conditioning: Embedding | None
    layers: tuple[GnnLayer[Prepared], ...]
    last_node_hidden: Prepared | None
    """The first layer of the last node MLP. Its second is folded into each head, since the heads are narrower."""
    heads: dict[str, tuple[Head[Prepared], ...]]
    """By name, for each readout. The residual featurizer reads out after each layer, the feedforward one at the end."""
    last_layers: dict[str, Tensor]
    """By head, the float64 matrix from an atom's pooled features, readout after readout, to its outputs."""
