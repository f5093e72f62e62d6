"""PET's weights after folding. Each `Prepared` is one `Linear`, in a backend's own form."""

from dataclasses import dataclass
from typing import Generic

from tripet.checkpoint.contents import Hypers
from tripet.ops.protocol import Prepared
from tripet.ops.weights import AffineNorm, Projection, Table


@dataclass(frozen=True)
class Mlp(Generic[Prepared]):
    hidden: Prepared
    output: Prepared


@dataclass(frozen=True)
class WideNode(Generic[Prepared]):
    """What a block does for a node that is wider than a token."""

    contraction: Prepared
    expansion: Prepared
    """Under PreLN it includes the attention's output layer."""
    mlp: Mlp[Prepared] | None
    """None if it is the network's `last_node_mlp`."""
    lift: Prepared | None
    """From the few coordinates that a node starts in, to all of d_node."""


@dataclass(frozen=True)
class Block(Generic[Prepared]):
    qkv: Prepared
    attention_output: Prepared
    mlp: Mlp[Prepared]
    post_norms: tuple[AffineNorm, AffineNorm] | None
    """PostLN's two norms. Under PreLN they are folded into `qkv` and `mlp`."""
    wide_node: WideNode[Prepared] | None


@dataclass(frozen=True)
class Head(Generic[Prepared]):
    mlp: Mlp[Prepared]
    projection: Projection | None
    """Only an energy's last layer runs in the network; the others act on pooled features."""
    bypass: Prepared | None
    """After a `last_node_mlp`, `mlp` takes that one's hidden rows, and this adds the nodes' part of its first layer."""


@dataclass(frozen=True)
class Readout(Generic[Prepared]):
    node: Head[Prepared]
    edge: Head[Prepared]


@dataclass(frozen=True)
class Layer(Generic[Prepared]):
    node_table: Table | None
    """Where the nodes start afresh."""
    compress: Mlp[Prepared]
    blocks: tuple[Block[Prepared], ...]
    combine: Mlp[Prepared] | None
    """The feedforward featurizer's. The residual featurizer averages."""


@dataclass(frozen=True)
class Network(Generic[Prepared]):
    hypers: Hypers
    first_messages: Table
    conditioning: Table | None
    layers: tuple[Layer[Prepared], ...]
    last_node_mlp: Mlp[Prepared] | None
    """The heads are narrower than the nodes, so each has this MLP's output layer folded into its own first."""
    readouts: dict[str, tuple[Readout[Prepared], ...]]
    """By head. The residual featurizer has one after each layer, the feedforward featurizer one in all."""
