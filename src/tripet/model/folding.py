"""Fold a checkpoint's weights into the fewest operations that give the same function. Autograd can follow it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from tripet.checkpoint.contents import Checkpoint
from tripet.model.network import BACKBONE, Block, GnnLayer, Network, WideNode
from tripet.ops.protocol import Backend
from tripet.ops.weights import (
    LAYER_NORM_EPSILON,
    AffineNorm,
    Attention,
    Embedding,
    Head,
    Key,
    Linear,
    Mlp,
    Norm,
    Prepared,
    Projection,
    WeightBuffers,
)
from tripet.structures.voigt import to_voigt

_LAYER_NORM = Norm(True, LAYER_NORM_EPSILON)


@dataclass(frozen=True)
class Folding:
    """How weights are folded."""

    device: torch.device | None = None
    """Where to fold, if not on the device that runs the steps. The plain backend also runs its products there."""
    trainable: bool = False
    """Whether the weights are folded again at every step. If so, the fold is in the backend's dtype, not float64."""
    balances: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """In training, each layer's powers of two from the first fold. Any powers of two give the same function."""


def projections_of(last_layer: Tensor, backend: Backend[Any], readouts: int) -> list[tuple[Projection, Projection]]:
    """Each readout's node and edge projections, from a vector over the pooled features, or from one for each atom."""
    found = []
    for own in last_layer.chunk(readouts, dim=-1):
        weights, biases = own[..., :-2].chunk(2, dim=-1), own[..., -2:].unbind(-1)
        node, edge = (Projection(backend.store(w), b.clone()) for w, b in zip(weights, biases, strict=True))
        found.append((node, edge))
    return found


class WeightFolder(Generic[Prepared]):
    """One fold of a checkpoint. The backend prepares each layer as it is made, so float64 copies never pile up."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        folding: Folding,
        backend: Backend[Prepared],
        prepare: Callable[[Linear], Prepared],
        buffers: WeightBuffers,
    ) -> None:
        self._checkpoint, self._hypers, self._folding = checkpoint, checkpoint.hypers, folding
        self._backend, self._prepare, self._buffers = backend, prepare, buffers
        is_layer_norm = self._hypers.normalization == "LayerNorm"
        self._norm = _LAYER_NORM if is_layer_norm else Norm(False, checkpoint.rms_epsilon)
        self._last_node_mlp: Mlp[Linear] | None = None

    def network(self, targets: Mapping[str, str]) -> Network[Prepared]:
        """The folded network, with a head for each of these targets."""
        hypers, readouts = self._hypers, range(self._hypers.readouts)
        layers, last = tuple(self.layer(index) for index in range(hypers.num_gnn_layers)), self._last_node_mlp
        hidden, output = (self._prepare(last.hidden), (self._prepare(last.output),)) if last else (None, ())
        heads = {head: tuple(self._head(target, index) for index in readouts) for head, target in targets.items()}
        last_layers = {head: self._buffers.hold(self._last_layer(head, target)) for head, target in targets.items()}
        for_energy = (
            (Projection(*map(self._buffers.hold, vars(one).values())) for one in pair)
            for pair in projections_of(last_layers["energy"].detach()[:, 0], self._backend, hypers.readouts)
        )
        heads["energy"] = tuple(replace(head, projections=tuple(next(for_energy))) for head in heads["energy"])  # type: ignore[arg-type]
        return Network(
            hypers=hypers,
            first_messages=self.embedding(self.tensor("edge_embedder.weight"), "neighbor_element"),
            conditioning=self.conditioning() if hypers.system_conditioning else None,
            layers=layers,
            last_node_hidden=hidden,
            heads={BACKBONE: (Head(output, ()),) * hypers.readouts} | heads,
            last_layers=last_layers,
        )

    def embedding(self, rows: Tensor, key: Key) -> Embedding:
        return Embedding(self._store(rows), key, rows.shape[1])

    def tensor(self, name: str) -> Tensor:
        weight = self._checkpoint.weights[name]
        dtype = self._backend.dtype if self._folding.trainable else torch.float64
        return weight.to(self._folding.device, copy=not weight.requires_grad).to(dtype)

    def conditioning(self) -> Embedding:
        """The vector that is added to the nodes, for every charge and spin."""
        charges = self.tensor("system_conditioning.charge_embedding.weight")
        spins = self.tensor("system_conditioning.spin_multiplicity_embedding.weight")
        inputs = torch.cat([charges.repeat_interleave(len(spins), 0), spins.repeat(len(charges), 1)], dim=1)
        first, second = self._linear("system_conditioning.project.0"), self._linear("system_conditioning.project.2")
        return self.embedding(silu(inputs @ first.weight.T + first.bias) @ second.weight.T + second.bias, "condition")

    def layer(self, index: int) -> GnnLayer[Prepared]:
        hypers, name = self._hypers, f"gnn_layers.{index}"
        residual = hypers.featurizer_type == "residual"
        embedding = self.tensor(f"node_embedders.{index}.weight") if residual or index == 0 else None
        first, embedding = self._block(f"{name}.trans.layers.0", embedding)
        later = (self._block(f"{name}.trans.layers.{a}", None)[0] for a in range(1, hypers.num_attention_layers))
        combine = None
        if not residual:
            hidden, norm = self._linear(f"combination_mlps.{index}.0"), f"combination_norms.{index}"
            hidden = replace(self._after_norm(hidden, norm, _LAYER_NORM), norm=None, input_sections=2)
            combine = self._silu_mlp(hidden, self._linear(f"combination_mlps.{index}.2"))
        return GnnLayer(
            node_embedding=None if embedding is None else self.embedding(embedding, "element"),
            compress=self._silu_mlp(self._edge_input(index), self._linear(f"{name}.compress.2")),
            blocks=(first, *later),
            combine=combine,
        )

    def _head(self, target: str, index: int) -> Head[Prepared]:
        node, edge = ([self._linear(f"{kind}_heads.{target}.{index}.{k}") for k in "02"] for kind in ("node", "edge"))
        bypass = None
        if self._last_node_mlp:
            name = node[0].name.replace(f"{index}.0", f"{index}.bypass")
            bypass = self._prepare(Linear(name, node[0].weight, torch.zeros_like(node[0].bias)))
            node[0] = _chained(self._last_node_mlp.output, node[0])
        layers = (tuple(self._prepare(replace(layer, activation="silu")) for layer in own) for own in (node, edge))
        return Head(next(layers), next(layers), bypass)

    def _last_layer(self, head: str, target: str) -> Tensor:
        """See `Network.last_layers`. The energy's is in eV, and the stress's in Voigt order."""
        rows = []
        for index in range(self._hypers.readouts):
            node, edge = (self._linear(self._checkpoint.last_layer(target, kind, index)) for kind in ("node", "edge"))
            rows += [node.weight.T, edge.weight.T, node.bias[None], edge.bias[None]]
        matrix = torch.cat(rows).double()
        if head == "energy":
            return matrix * self._checkpoint.targets[target].scales.tolist()[0]
        return to_voigt(matrix.unflatten(1, (3, 3))) if head == "stress" else matrix

    def _edge_input(self, index: int) -> Linear:
        """Fold `compress.0`: its geometry input becomes 4 wide, and its element input a table of biases."""
        name, width = f"gnn_layers.{index}", self._hypers.d_pet
        compress, embedder = self._linear(f"{name}.compress.0"), self._linear(f"{name}.edge_embedder")
        of_geometry, of_element, of_message = compress.weight.tensor_split([width, 2 * width], dim=1)
        elements = self.tensor(f"{name}.neighbor_embedder.weight" if index else "edge_embedder.weight")
        bias = elements @ of_element.T + of_geometry @ embedder.bias + compress.bias
        return Linear(compress.name, of_message.contiguous(), bias, geometry=of_geometry @ embedder.weight)

    def _block(self, name: str, embedding: Tensor | None) -> tuple[Block[Prepared], Tensor | None]:
        """A transformer block. If the nodes start here, their `embedding` comes back in the basis that it takes."""
        hypers, prepare = self._hypers, self._prepare
        pre_norm = hypers.transformer_type == "PreLN"
        norms = f"{name}.norm_attention", f"{name}.norm_mlp"
        qkv, output = self._linear(f"{name}.attention.input_linear"), self._linear(f"{name}.attention.output_linear")
        hidden = self._linear(f"{name}.mlp.w_in")
        if pre_norm:
            qkv, hidden = self._after_norm(qkv, norms[0]), self._after_norm(hidden, norms[1])
        # Softmax ignores the keys' bias. Its weights add up to 1, so the values' bias can move to the output layer.
        query_bias, _, value_bias = qkv.bias.chunk(3)
        qkv = replace(qkv, bias=pad(query_bias, (0, 2 * len(query_bias))))
        output = replace(output, bias=output.bias + output.weight @ value_bias)
        logit_scale = 1 / (hypers.head_width**0.5 * hypers.attention_temperature)
        qkv, output = self._balanced(qkv, output, partial(_attention_factors, logit_scale))
        wide_node, edge_output = None, prepare(output)
        node_output = edge_output
        if hypers.d_node != hypers.d_pet:
            expansion = self._linear(f"{name}.center_expansion")
            expansion = _chained(output, expansion) if pre_norm else expansion
            wide_node, embedding = self._wide_node(name, expansion, embedding)
            if pre_norm and wide_node.expansion:
                node_output, wide_node = wide_node.expansion, replace(wide_node, expansion=None)
        block = Block(
            attention=Attention(prepare(qkv), node_output, edge_output, hypers.num_heads),
            mlp=Mlp(*map(prepare, self._feed_forward(hidden, self._linear(f"{name}.mlp.w_out")))),
            post_norms=None if pre_norm else (self._stored_norm(norms[0]), self._stored_norm(norms[1])),
            wide_node=wide_node,
        )
        return block, embedding

    def _wide_node(
        self, name: str, expansion: Linear, embedding: Tensor | None
    ) -> tuple[WideNode[Prepared], Tensor | None]:
        """A node that has just started is an embedding plus an expansion, so it spans few of its d_node dimensions.

        In an orthogonal basis of that span an RMSNorm is unchanged, and the widest product is several times shorter.
        """
        contraction, lift = self._linear(f"{name}.center_contraction"), None
        hidden = self._after_norm(self._linear(f"{name}.center_mlp.w_in"), f"{name}.norm_center_features")
        width, span = self._hypers.d_node, self._hypers.d_pet + len(self._checkpoint.elements) + 1
        # A QR at every step of training would cost more than it saves.
        if embedding is not None and not self._norm.centred and span <= width // 2 and not self._folding.trainable:
            # The QR runs on the host, where it needs no start-up of a solver library.
            basis = torch.linalg.qr(torch.cat([expansion.weight, embedding.T, expansion.bias[:, None]], dim=1).cpu())[0]
            stretch = (width / span) ** 0.5  # This keeps the mean square, which is now over fewer values.
            up, down = basis.to(embedding) * stretch, basis.to(embedding).T / stretch
            embedding = embedding @ down.T
            expansion = replace(expansion, weight=down @ expansion.weight, bias=down @ expansion.bias)
            contraction, hidden = (replace(layer, weight=layer.weight @ up) for layer in (contraction, hidden))
            lift = self._prepare(Linear(f"{name}.center_lift", up, up.new_zeros(width)))
        hidden, output = self._feed_forward(hidden, self._linear(f"{name}.center_mlp.w_out"))
        mlp = None
        if not lift and self._feeds_only_heads(name):
            self._last_node_mlp = Mlp(hidden, output)
        else:
            mlp = Mlp(self._prepare(hidden), self._prepare(output))
        return WideNode(self._prepare(contraction), self._prepare(expansion), mlp, lift), embedding

    def _feeds_only_heads(self, block: str) -> bool:
        hypers = self._hypers
        is_last = block == f"gnn_layers.{hypers.num_gnn_layers - 1}.trans.layers.{hypers.num_attention_layers - 1}"
        return is_last and hypers.featurizer_type == "feedforward" and not hypers.system_conditioning

    def _feed_forward(self, hidden: Linear, output: Linear) -> tuple[Linear, Linear]:
        if self._hypers.activation == "SiLU":
            return replace(hidden, activation="silu"), output
        return self._balanced(replace(hidden, activation="gated"), output, _gated_factors)

    def _balanced(
        self, first: Linear, second: Linear, factors_for: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> tuple[Linear, Linear]:
        """Scale the first layer's rows against each other and against the second's columns, which keeps the function.

        Rows of equal size keep the values that share an FP16 scale close to one another.
        """
        balances = self._folding.balances if self._folding.trainable else {}
        if first.name not in balances:
            balances[first.name] = factors_for(_row_sizes(first))
        rows, columns = balances[first.name]
        first = replace(first, weight=first.weight * rows[:, None], bias=first.bias * rows)
        return first, replace(second, weight=second.weight * columns)

    def _silu_mlp(self, hidden: Linear, output: Linear) -> Mlp[Prepared]:
        return Mlp(self._prepare(replace(hidden, activation="silu")), self._prepare(output))

    def _linear(self, name: str) -> Linear:
        return Linear(name, self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"))

    def _store(self, values: Tensor) -> Tensor:
        return self._buffers.hold(self._backend.store(values))

    def _stored_norm(self, name: str) -> AffineNorm:
        gain = self.tensor(f"{name}.weight")
        bias = self.tensor(f"{name}.bias") if self._norm.centred else torch.zeros_like(gain)
        return AffineNorm(self._norm, self._store(gain), self._store(bias))

    def _after_norm(self, linear: Linear, name: str, norm: Norm | None = None) -> Linear:
        """The layer, with the named norm's gain and bias merged into it. An RMSNorm has no bias."""
        norm = norm or self._norm
        bias = linear.weight @ self.tensor(f"{name}.bias") + linear.bias if norm.centred else linear.bias
        return Linear(linear.name, linear.weight * self.tensor(f"{name}.weight"), bias, norm)


def _chained(first: Linear, second: Linear) -> Linear:
    return replace(second, weight=second.weight @ first.weight, bias=second.weight @ first.bias + second.bias)


def _row_sizes(linear: Linear) -> Tensor:
    sizes = torch.cat([linear.weight.detach().norm(dim=1)[None], linear.bias.detach()[None]]).norm(dim=0)
    return torch.where(sizes > 0, sizes, 1)


def _power_of_two(x: Tensor) -> Tensor:
    return 2 ** x.log2().round()


def _attention_factors(logit_scale: float, sizes: Tensor) -> tuple[Tensor, Tensor]:
    query, key, value = sizes.chunk(3)
    balance, value = _power_of_two((key / query).sqrt()), _power_of_two(value)
    return torch.cat([logit_scale * balance, 1 / balance, 1 / value]), value


def _gated_factors(sizes: Tensor) -> tuple[Tensor, Tensor]:
    value = _power_of_two(sizes.chunk(2)[0])
    return torch.cat([1 / value, torch.ones_like(value)]), value
