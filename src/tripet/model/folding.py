"""Fold a checkpoint's weights, in float64, into the fewest operations that give the same function."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import silu

from tripet.checkpoint.contents import Checkpoint
from tripet.model.network import Block, Head, Layer, Mlp, Network, Readout, WideNode
from tripet.ops.protocol import LAYER_NORM_EPSILON, AffineNorm, Linear, Norm, Projection, Table, Weights
from tripet.ops.zbl import zbl_table


def fold(checkpoint: Checkpoint, target: str, prepare: Callable[[Weights], object]) -> Network:
    """The network for one energy target. `prepare` takes each piece at once, so float64 copies never pile up."""
    folder, hypers, radii = _Folder(checkpoint, target, prepare), checkpoint.hypers, checkpoint.covalent_radii
    return Network(
        hypers=hypers,
        first_messages=prepare(Table(folder.tensor("edge_embedder.weight"), "neighbor_element")),
        conditioning=prepare(folder.conditioning()) if hypers.system_conditioning else None,
        layers=tuple(folder.layer(index) for index in range(hypers.num_gnn_layers)),
        composition=checkpoint.energies[target].composition,
        zbl=None if radii is None else zbl_table(checkpoint.elements, radii),
        reach=hypers.cutoff if radii is None else max(hypers.cutoff, 2 * radii.max().item()),
    )


class _Folder:
    def __init__(self, checkpoint: Checkpoint, target: str, prepare: Callable[[Weights], object]) -> None:
        self._checkpoint, self._hypers, self._target, self._prepare = checkpoint, checkpoint.hypers, target, prepare

    def tensor(self, name: str) -> Tensor:
        return self._checkpoint.weights[name].detach().to(torch.float64, copy=True)

    def conditioning(self) -> Table:
        """The vector that is added to the nodes, for every charge and spin."""
        charges = self.tensor("system_conditioning.charge_embedding.weight")
        spins = self.tensor("system_conditioning.spin_multiplicity_embedding.weight")
        inputs = torch.cat([charges.repeat_interleave(len(spins), 0), spins.repeat(len(charges), 1)], dim=1)
        first, second = self._linear("system_conditioning.project.0"), self._linear("system_conditioning.project.2")
        return Table(silu(inputs @ first.weight.T + first.bias) @ second.weight.T + second.bias, "condition")

    def layer(self, index: int) -> Layer:
        hypers, name = self._hypers, f"gnn_layers.{index}"
        residual = hypers.featurizer_type == "residual"
        node_table = combine = readout = None
        if residual or index == 0:
            node_table = self._prepare(Table(self.tensor(f"node_embedders.{index}.weight"), "element"))
        if not residual:
            norm = self._norm(f"combination_norms.{index}", "LayerNorm")
            hidden = replace(
                _after_norm(self._linear(f"combination_mlps.{index}.0"), norm), norm=None, input_sections=2
            )
            combine = self._silu_mlp(hidden, self._linear(f"combination_mlps.{index}.2"))
        if residual or index == hypers.num_gnn_layers - 1:
            readout = Readout(*(self._head(kind, index if residual else 0) for kind in ("node", "edge")))
        return Layer(
            node_table=node_table,
            compress=self._silu_mlp(self._edge_input(index), self._linear(f"{name}.compress.2")),
            blocks=tuple(self._block(f"{name}.trans.layers.{a}") for a in range(hypers.num_attention_layers)),
            combine=combine,
            readout=readout,
        )

    def _edge_input(self, index: int) -> Linear:
        """`compress.0`: its geometry part becomes 4 wide, and its element part a table. The first has no other."""
        name, width = f"gnn_layers.{index}", self._hypers.d_pet
        compress, embedder = self._linear(f"{name}.compress.0"), self._linear(f"{name}.edge_embedder")
        of_geometry, of_element, of_message = compress.weight.tensor_split([width, 2 * width], dim=1)
        elements = self.tensor(f"{name}.neighbor_embedder.weight" if index else "edge_embedder.weight")
        bias = elements @ of_element.T + of_geometry @ embedder.bias + compress.bias
        return Linear(of_message.contiguous(), bias, geometry=of_geometry @ embedder.weight)

    def _block(self, name: str) -> Block:
        hypers, prepare = self._hypers, self._prepare
        pre_norm = hypers.transformer_type == "PreLN"
        norms = self._norm(f"{name}.norm_attention"), self._norm(f"{name}.norm_mlp")
        qkv, output = self._linear(f"{name}.attention.input_linear"), self._linear(f"{name}.attention.output_linear")
        if pre_norm:
            qkv = _after_norm(qkv, norms[0])
        query, key, value = _row_sizes(qkv).chunk(3)
        logit_scale = 1 / ((hypers.d_pet // hypers.num_heads) ** 0.5 * hypers.attention_temperature)
        balance, value = _power_of_two((key / query).sqrt()), _power_of_two(value)
        qkv = _scale_rows(qkv, torch.cat([logit_scale * balance, 1 / balance, 1 / value]))
        output = replace(output, weight=output.weight * value)
        wide_node = None
        if hypers.d_node != hypers.d_pet:
            expansion = self._linear(f"{name}.center_expansion")
            if pre_norm:
                expansion = Linear(expansion.weight @ output.weight, expansion.weight @ output.bias + expansion.bias)
            wide_node = WideNode(
                contraction=prepare(self._linear(f"{name}.center_contraction")),
                expansion=prepare(expansion),
                mlp=self._feed_forward(f"{name}.center_mlp", self._norm(f"{name}.norm_center_features")),
            )
        return Block(
            qkv=prepare(qkv),
            attention_output=prepare(output),
            mlp=self._feed_forward(f"{name}.mlp", norms[1] if pre_norm else None),
            post_norms=None if pre_norm else (prepare(norms[0]), prepare(norms[1])),
            wide_node=wide_node,
        )

    def _feed_forward(self, name: str, norm: AffineNorm | None) -> Mlp:
        hidden, output = self._linear(f"{name}.w_in"), self._linear(f"{name}.w_out")
        if norm:
            hidden = _after_norm(hidden, norm)
        if self._hypers.activation == "SiLU":
            return self._silu_mlp(hidden, output)
        value = _power_of_two(_row_sizes(hidden).chunk(2)[0])
        hidden = replace(_scale_rows(hidden, torch.cat([1 / value, torch.ones_like(value)])), activation="gated")
        return Mlp(self._prepare(hidden), self._prepare(replace(output, weight=output.weight * value)))

    def _head(self, kind: str, index: int) -> Head:
        target = self._target
        name, scale = f"{kind}_heads.{target}.{index}", self._checkpoint.energies[target].scale
        last = self._linear(f"{kind}_last_layers.{target}.{index}.{target}___0")
        mlp = self._silu_mlp(self._linear(f"{name}.0"), replace(self._linear(f"{name}.2"), activation="silu"))
        return Head(mlp, self._prepare(Projection(scale * last.weight[0], scale * last.bias.item())))

    def _silu_mlp(self, hidden: Linear, output: Linear) -> Mlp:
        return Mlp(self._prepare(replace(hidden, activation="silu")), self._prepare(output))

    def _linear(self, name: str) -> Linear:
        return Linear(self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"))

    def _norm(self, name: str, kind: str | None = None) -> AffineNorm:
        gain = self.tensor(f"{name}.weight")
        if (kind or self._hypers.normalization) == "LayerNorm":
            return AffineNorm(Norm(True, LAYER_NORM_EPSILON), gain, self.tensor(f"{name}.bias"))
        return AffineNorm(Norm(False, self._checkpoint.rms_epsilon), gain, torch.zeros_like(gain))


def _after_norm(linear: Linear, norm: AffineNorm) -> Linear:
    return Linear(linear.weight * norm.gain, linear.weight @ norm.bias + linear.bias, norm.norm)


# A channel of Q can be scaled against K's, and one of V or of a gated value against the next layer's column,
# without changing the function. Evening them out keeps the values that share an FP16 scale close in size.


def _row_sizes(linear: Linear) -> Tensor:
    sizes = torch.hypot(linear.weight.norm(dim=1), linear.bias)
    return torch.where(sizes > 0, sizes, 1)


def _power_of_two(x: Tensor) -> Tensor:
    return torch.exp2(x.log2().round())


def _scale_rows(linear: Linear, factors: Tensor) -> Linear:
    return replace(linear, weight=linear.weight * factors[:, None], bias=linear.bias * factors)
