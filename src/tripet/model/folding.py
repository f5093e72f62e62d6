"""Fold a checkpoint's weights, in float64, into the fewest operations that give the same function."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Generic

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from tripet.checkpoint.contents import Checkpoint
from tripet.model.network import Block, Head, Layer, Mlp, Network, Readout, WideNode
from tripet.ops.protocol import Prepared
from tripet.ops.weights import LAYER_NORM_EPSILON, AffineNorm, Key, Linear, Norm, Projection, Table


def fold(
    checkpoint: Checkpoint,
    targets: Mapping[str, str],
    device: torch.device,
    prepare: Callable[[Linear], Prepared],
    store: Callable[[Tensor], Tensor],
) -> Network[Prepared]:
    """The network for these heads' targets. A backend takes each piece at once, so float64 copies never pile up."""
    folder, hypers = _Folder(checkpoint, device, prepare, store), checkpoint.hypers
    layers = tuple(folder.layer(index) for index in range(hypers.num_gnn_layers))
    return Network(
        hypers=hypers,
        first_messages=folder.table(folder.tensor("edge_embedder.weight"), "neighbor_element"),
        conditioning=folder.conditioning() if hypers.system_conditioning else None,
        layers=layers,
        last_node_mlp=folder.last_node_mlp,
        readouts={head: folder.readouts(target, head == "energy") for head, target in targets.items()},
    )


def last_layer(checkpoint: Checkpoint, target: str, kind: str, readout: int) -> tuple[Tensor, Tensor]:
    """The weight and bias that end a "node" or "edge" head. Their name ends in that of the target's one block."""
    prefix, weights = f"{kind}_last_layers.{target}.{readout}.", checkpoint.weights
    (name,) = {name.rpartition(".")[0] for name in weights if name.startswith(prefix)}
    return weights[f"{name}.weight"].detach().double(), weights[f"{name}.bias"].detach().double()


def energy_projection(checkpoint: Checkpoint, target: str, kind: str, readout: int) -> Projection:
    weight, bias = last_layer(checkpoint, target, kind, readout)
    scale = checkpoint.targets[target].scales[0].item()
    return Projection(scale * weight[0], scale * bias)


class _Folder(Generic[Prepared]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        prepare: Callable[[Linear], Prepared],
        store: Callable[[Tensor], Tensor],
    ) -> None:
        self._checkpoint, self._hypers, self._device = checkpoint, checkpoint.hypers, device
        self._prepare, self._store = prepare, store
        self.last_node_mlp: Mlp[Prepared] | None = None
        self._last_node_output: Linear | None = None

    def table(self, rows: Tensor, key: Key) -> Table:
        return Table(self._store(rows), key, rows.shape[1])

    def tensor(self, name: str) -> Tensor:
        return self._checkpoint.weights[name].detach().to(self._device, copy=True).double()

    def conditioning(self) -> Table:
        """The vector that is added to the nodes, for every charge and spin."""
        charges = self.tensor("system_conditioning.charge_embedding.weight")
        spins = self.tensor("system_conditioning.spin_multiplicity_embedding.weight")
        inputs = torch.cat([charges.repeat_interleave(len(spins), 0), spins.repeat(len(charges), 1)], dim=1)
        first, second = self._linear("system_conditioning.project.0"), self._linear("system_conditioning.project.2")
        return self.table(silu(inputs @ first.weight.T + first.bias) @ second.weight.T + second.bias, "condition")

    def layer(self, index: int) -> Layer[Prepared]:
        hypers, name = self._hypers, f"gnn_layers.{index}"
        residual = hypers.featurizer_type == "residual"
        table = self.tensor(f"node_embedders.{index}.weight") if residual or index == 0 else None
        first, table = self._block(f"{name}.trans.layers.0", table)
        later = (self._block(f"{name}.trans.layers.{a}", None)[0] for a in range(1, hypers.num_attention_layers))
        combine = None
        if not residual:
            norm = self._norm(f"combination_norms.{index}", "LayerNorm")
            hidden = replace(
                _after_norm(self._linear(f"combination_mlps.{index}.0"), norm), norm=None, input_sections=2
            )
            combine = self._silu_mlp(hidden, self._linear(f"combination_mlps.{index}.2"))
        return Layer(
            node_table=None if table is None else self.table(table, "element"),
            compress=self._silu_mlp(self._edge_input(index), self._linear(f"{name}.compress.2")),
            blocks=(first, *later),
            combine=combine,
        )

    def readouts(self, target: str, is_energy: bool) -> tuple[Readout[Prepared], ...]:
        def head(kind: str, index: int) -> Head[Prepared]:
            name = f"{kind}_heads.{target}.{index}"
            first, bypass = self._linear(f"{name}.0"), None
            if kind == "node" and self._last_node_output:
                bypass = self._prepare(Linear(f"{name}.bypass", first.weight, torch.zeros_like(first.bias)))
                first = _chained(self._last_node_output, first)
            mlp = self._silu_mlp(first, replace(self._linear(f"{name}.2"), activation="silu"))
            if not is_energy:
                return Head(mlp, None, bypass)
            projection = energy_projection(self._checkpoint, target, kind, index)
            return Head(mlp, Projection(self._store(projection.weight), projection.bias.to(self._device)), bypass)

        return tuple(Readout(head("node", index), head("edge", index)) for index in range(self._hypers.readouts))

    def _edge_input(self, index: int) -> Linear:
        """`compress.0`: its geometry part becomes 4 wide, and its element part a table. The first has no other."""
        name, width = f"gnn_layers.{index}", self._hypers.d_pet
        compress, embedder = self._linear(f"{name}.compress.0"), self._linear(f"{name}.edge_embedder")
        of_geometry, of_element, of_message = compress.weight.tensor_split([width, 2 * width], dim=1)
        elements = self.tensor(f"{name}.neighbor_embedder.weight" if index else "edge_embedder.weight")
        bias = elements @ of_element.T + of_geometry @ embedder.bias + compress.bias
        return Linear(compress.name, of_message.contiguous(), bias, geometry=of_geometry @ embedder.weight)

    def _block(self, name: str, table: Tensor | None) -> tuple[Block[Prepared], Tensor | None]:
        """If the nodes start here, from `table`, it comes back in the coordinates that the block takes."""
        hypers, prepare = self._hypers, self._prepare
        pre_norm = hypers.transformer_type == "PreLN"
        norms = self._norm(f"{name}.norm_attention"), self._norm(f"{name}.norm_mlp")
        qkv, output = self._linear(f"{name}.attention.input_linear"), self._linear(f"{name}.attention.output_linear")
        hidden = self._linear(f"{name}.mlp.w_in")
        if pre_norm:
            qkv, hidden = _after_norm(qkv, norms[0]), _after_norm(hidden, norms[1])
        # Softmax ignores the keys' bias, and its shares add up to 1, which passes the values' bias on whole.
        query_bias, _, value_bias = qkv.bias.chunk(3)
        qkv = replace(qkv, bias=pad(query_bias, (0, 2 * len(query_bias))))
        output = replace(output, bias=output.bias + output.weight @ value_bias)
        query, key, value = _row_sizes(qkv).chunk(3)
        logit_scale = 1 / (hypers.head_width**0.5 * hypers.attention_temperature)
        balance, value = _power_of_two((key / query).sqrt()), _power_of_two(value)
        qkv = _scale_rows(qkv, torch.cat([logit_scale * balance, 1 / balance, 1 / value]))
        output = replace(output, weight=output.weight * value)
        wide_node = None
        if hypers.d_node != hypers.d_pet:
            expansion = self._linear(f"{name}.center_expansion")
            if pre_norm:
                expansion = _chained(output, expansion)
            wide_node, table = self._wide_node(name, expansion, table)
        block = Block(
            qkv=prepare(qkv),
            attention_output=prepare(output),
            mlp=Mlp(*map(prepare, self._feed_forward(hidden, self._linear(f"{name}.mlp.w_out")))),
            post_norms=None if pre_norm else (self._stored_norm(norms[0]), self._stored_norm(norms[1])),
            wide_node=wide_node,
        )
        return block, table

    def _wide_node(
        self, name: str, expansion: Linear, table: Tensor | None
    ) -> tuple[WideNode[Prepared], Tensor | None]:
        """A node that has just started is a table row plus an expansion, so it spans few of its d_node dimensions.

        In an orthogonal basis of that span an RMSNorm is unchanged, and the widest product is several times shorter.
        """
        contraction, lift, norm = (
            self._linear(f"{name}.center_contraction"),
            None,
            self._norm(f"{name}.norm_center_features"),
        )
        hidden = _after_norm(self._linear(f"{name}.center_mlp.w_in"), norm)
        width, span = self._hypers.d_node, self._hypers.d_pet + len(self._checkpoint.elements) + 1
        if table is not None and not norm.norm.centred and span <= width // 2:
            # On the host, where QR needs no start-up of a solver library.
            basis = torch.linalg.qr(torch.cat([expansion.weight, table.T, expansion.bias[:, None]], dim=1).cpu())[0]
            stretch = (width / span) ** 0.5  # Keeps the mean square, which is now over fewer values.
            up, down = basis.to(table) * stretch, basis.to(table).T / stretch
            table, expansion = (
                table @ down.T,
                replace(expansion, weight=down @ expansion.weight, bias=down @ expansion.bias),
            )
            contraction, hidden = (replace(layer, weight=layer.weight @ up) for layer in (contraction, hidden))
            lift = self._prepare(Linear(f"{name}.center_lift", up, up.new_zeros(width)))
        hidden, output = self._feed_forward(hidden, self._linear(f"{name}.center_mlp.w_out"))
        mlp: Mlp[Prepared] | None = Mlp(self._prepare(hidden), self._prepare(output))
        if not lift and self._feeds_only_heads(name):
            mlp, self.last_node_mlp, self._last_node_output = None, mlp, output
        return WideNode(self._prepare(contraction), self._prepare(expansion), mlp, lift), table

    def _feeds_only_heads(self, block: str) -> bool:
        hypers = self._hypers
        is_last = block == f"gnn_layers.{hypers.num_gnn_layers - 1}.trans.layers.{hypers.num_attention_layers - 1}"
        return is_last and hypers.featurizer_type == "feedforward" and not hypers.system_conditioning

    def _feed_forward(self, hidden: Linear, output: Linear) -> tuple[Linear, Linear]:
        if self._hypers.activation == "SiLU":
            return replace(hidden, activation="silu"), output
        value = _power_of_two(_row_sizes(hidden).chunk(2)[0])
        hidden = replace(_scale_rows(hidden, torch.cat([1 / value, torch.ones_like(value)])), activation="gated")
        return hidden, replace(output, weight=output.weight * value)

    def _silu_mlp(self, hidden: Linear, output: Linear) -> Mlp[Prepared]:
        return Mlp(self._prepare(replace(hidden, activation="silu")), self._prepare(output))

    def _linear(self, name: str) -> Linear:
        return Linear(name, self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"))

    def _stored_norm(self, norm: AffineNorm) -> AffineNorm:
        return replace(norm, gain=self._store(norm.gain), bias=self._store(norm.bias))

    def _norm(self, name: str, kind: str | None = None) -> AffineNorm:
        gain = self.tensor(f"{name}.weight")
        if (kind or self._hypers.normalization) == "LayerNorm":
            return AffineNorm(Norm(True, LAYER_NORM_EPSILON), gain, self.tensor(f"{name}.bias"))
        return AffineNorm(Norm(False, self._checkpoint.rms_epsilon), gain, torch.zeros_like(gain))


def _chained(first: Linear, second: Linear) -> Linear:
    return replace(second, weight=second.weight @ first.weight, bias=second.weight @ first.bias + second.bias)


def _after_norm(linear: Linear, norm: AffineNorm) -> Linear:
    return Linear(linear.name, linear.weight * norm.gain, linear.weight @ norm.bias + linear.bias, norm.norm)


# A channel of Q can be scaled against K's, and one of V or of a gated value against the next layer's column,
# without changing the function. Evening them out keeps the values that share an FP16 scale close in size.


def _row_sizes(linear: Linear) -> Tensor:
    sizes = torch.hypot(linear.weight.norm(dim=1), linear.bias)
    return torch.where(sizes > 0, sizes, 1)


def _power_of_two(x: Tensor) -> Tensor:
    return torch.exp2(x.log2().round())


def _scale_rows(linear: Linear, factors: Tensor) -> Linear:
    return replace(linear, weight=linear.weight * factors[:, None], bias=linear.bias * factors)
