"""PET's weights after folding. Each `object` is what a backend prepared from one `tripet.ops.protocol.Weights`."""

from dataclasses import dataclass

from torch import Tensor

from tripet.checkpoint.contents import Hypers


@dataclass(frozen=True)
class Mlp:
    hidden: object
    output: object


@dataclass(frozen=True)
class WideNode:
    """What a block does for a node that is wider than a token."""

    contraction: object
    expansion: object
    """Under PreLN it includes the attention's output layer."""
    mlp: Mlp
    lift: object | None
    """From the few coordinates that a node starts in, to all of d_node."""


@dataclass(frozen=True)
class Block:
    qkv: object
    attention_output: object
    mlp: Mlp
    post_norms: tuple[object, object] | None
    """PostLN's two norms. Under PreLN they are folded into `qkv` and `mlp`."""
    wide_node: WideNode | None


@dataclass(frozen=True)
class Head:
    mlp: Mlp
    projection: object | None
    """Only an energy's last layer runs in the network; the others act on pooled features."""


@dataclass(frozen=True)
class Readout:
    node: Head
    edge: Head


@dataclass(frozen=True)
class Layer:
    node_table: object | None
    """Where the nodes start afresh."""
    compress: Mlp
    blocks: tuple[Block, ...]
    combine: Mlp | None
    """The feedforward featurizer's. The residual featurizer averages."""


@dataclass(frozen=True)
class Network:
    hypers: Hypers
    first_messages: object
    conditioning: object | None
    layers: tuple[Layer, ...]
    readouts: dict[str, tuple[Readout, ...]]
    """By head. The residual featurizer has one after each layer, the feedforward featurizer one in all."""
    composition: Tensor
    zbl: Tensor | None
    reach: float
    """The longest distance at which two atoms interact directly."""
