"""What a PET model is made of, in the names of checkpoint version 16."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from tripet.errors import ModelError

GRID_FIRST_PROBE = 0.5
GRID_PROBES_PER_WIDTH = 4

HEADS = {
    "energy": ("energy",),
    "forces": ("non_conservative_force", "non_conservative_forces"),
    "stress": ("non_conservative_stress",),
}
"""The heads that tripet runs, and the names that their targets go by."""

_CHOICES = {
    "adaptive_cutoff_method": ("solver", "grid"),
    "cutoff_function": ("Bump", "Cosine"),
    "normalization": ("RMSNorm", "LayerNorm"),
    "activation": ("SwiGLU", "SiLU"),
    "transformer_type": ("PreLN", "PostLN"),
    "featurizer_type": ("feedforward", "residual"),
}
_COUNTS = ("d_pet", "d_node", "d_head", "d_feedforward", "num_heads", "num_gnn_layers", "num_attention_layers")
_POSITIVE = ("cutoff", "cutoff_width", "cutoff_width_adaptive", "attention_temperature")


@dataclass(frozen=True, kw_only=True)
class Hypers:
    """Hyperparameters, under metatrain's names. The defaults are those of the published models."""

    d_pet: int
    d_node: int
    d_head: int
    d_feedforward: int
    num_gnn_layers: int
    num_attention_layers: int
    cutoff: float
    num_neighbors_adaptive: float | None
    num_heads: int = 8
    adaptive_cutoff_method: str = "solver"
    cutoff_function: str = "Bump"
    cutoff_width: float = 0.5
    cutoff_width_adaptive: float = 1.0
    normalization: str = "RMSNorm"
    activation: str = "SwiGLU"
    attention_temperature: float = 1.0
    transformer_type: str = "PreLN"
    featurizer_type: str = "feedforward"
    zbl: bool = False
    system_conditioning: bool = False
    max_charge: int = 10
    max_spin_multiplicity: int = 10

    def __post_init__(self) -> None:
        wrong = [name for name, choices in _CHOICES.items() if getattr(self, name) not in choices]
        wrong += [name for name in _COUNTS if not (isinstance(getattr(self, name), int) and getattr(self, name) > 0)]
        positive = _POSITIVE if self.num_neighbors_adaptive is None else (*_POSITIVE, "num_neighbors_adaptive")
        wrong += [name for name in positive if not 0 < getattr(self, name) < math.inf]
        if wrong:
            raise ModelError(f"unsupported hyperparameter {wrong[0]} = {getattr(self, wrong[0])!r}")
        if self.d_pet % self.num_heads:
            raise ModelError(f"d_pet = {self.d_pet} is not a multiple of num_heads = {self.num_heads}")

    @property
    def radius_method(self) -> str:
        """How an atom's radius is chosen: "fixed", "solver" or "grid"."""
        return "fixed" if self.num_neighbors_adaptive is None else self.adaptive_cutoff_method

    @property
    def head_width(self) -> int:
        """Of one attention head."""
        return self.d_pet // self.num_heads

    @property
    def grid_probes(self) -> int:
        return math.ceil((self.cutoff - GRID_FIRST_PROBE) / (self.cutoff_width_adaptive / GRID_PROBES_PER_WIDTH))

    @property
    def typical_edges(self) -> int:
        """Edges per atom in condensed matter, for sizing before any are counted."""
        return int(1.5 * (self.num_neighbors_adaptive or 30))

    @property
    def readouts(self) -> int:
        return self.num_gnn_layers if self.featurizer_type == "residual" else 1

    @property
    def backbone_width(self) -> int:
        """Of an atom's features at one readout: its node's, and the sum of its edges'."""
        return self.d_node + self.d_pet


@dataclass(frozen=True)
class Target:
    """An atom's value is scales[element row] * network, and for an energy, plus composition[element row]."""

    scales: Tensor
    composition: Tensor | None = None


def digest_of(targets: Mapping[str, Target]) -> bytes:
    values = [(name, t.scales.tolist(), t.composition is None or t.composition.tolist()) for name, t in targets.items()]
    return hashlib.sha256(repr(sorted(values)).encode()).digest()


@dataclass(frozen=True)
class Tuning:
    """How tripet fine-tuned a model."""

    base_name: str
    base_fingerprint: str
    method: str
    elements: tuple[int, ...]
    """The atomic numbers that the data held."""


@dataclass(frozen=True)
class Checkpoint:
    """One PET model. Row k of every element table belongs to `elements[k]`."""

    name: str
    hypers: Hypers
    elements: tuple[int, ...]
    weights: dict[str, Tensor] = field(repr=False)
    targets: dict[str, Target] = field(repr=False)
    rms_epsilon: float
    covalent_radii: Tensor | None = field(default=None, repr=False)
    llpr: dict[str, Tensor] = field(default_factory=dict, repr=False)
    """The LLPR wrapper's own tensors, if there is one."""
    tuning: Tuning | None = None
    metadata: dict[str, str] = field(default_factory=dict, repr=False)
    """Authors and references, as metatomic's JSON: the network's under "pet", and its wrapper's under "llpr"."""
    stored_targets: bytes = field(default=b"", repr=False)
    """The digest of the targets that the buffers among `weights` hold. `targets` may have been replaced since."""

    @property
    def dtype(self) -> torch.dtype:
        """What a file stores the weights as. It sets RMSNorm's epsilon, and so is part of the model."""
        return torch.float64 if self.rms_epsilon == torch.finfo(torch.float64).eps else torch.float32

    @cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the weights, which identifies the model whatever its file is called."""
        digest = hashlib.sha256(f"{self.hypers.cutoff} {self.hypers.num_neighbors_adaptive}".encode())
        for name, weight in sorted(self.weights.items()):
            # Index buffers hold uninitialised memory.
            if weight.is_floating_point() or name.endswith(("_composition_buffer", "_scaler_buffer")):
                digest.update(weight.detach().contiguous().flatten().view(torch.uint8).numpy().data)
        if (targets := digest_of(self.targets)) != self.stored_targets:
            digest.update(targets)
        return digest.hexdigest()

    def last_layer(self, target: str, kind: str, readout: int) -> str:
        """The name of the layer that ends a "node" or "edge" head. It ends in the name of the target's one block."""
        prefix = f"{kind}_last_layers.{target}.{readout}."
        return next(name for name in self.weights if name.startswith(prefix)).rpartition(".")[0]

    def select_targets(self, variants: Mapping[str, str | None]) -> dict[str, str]:
        """The target for each head that the model has. Direct heads follow the energy's variant unless named."""
        allowed = {*(name for names in HEADS.values() for name in names), "energy_uncertainty"}
        if unknown := sorted(set(variants) - allowed):
            raise ModelError(f"variants has the key {unknown[0]!r}; the keys are {', '.join(sorted(allowed))}")
        energy = self.energy_variant(variants)
        if _bare_variant(variants.get("energy_uncertainty", energy), ("energy", "energy_uncertainty")) != energy:
            raise ModelError("the energy's uncertainty must be of the same variant as the energy")
        chosen = {}
        for head, names in HEADS.items():
            named = [variants[name] for name in names if name in variants and head != "energy"]
            variant = _bare_variant(named[0], names) if named else energy
            options = [name if variant is None else f"{name}/{variant}" for name in names]
            if found := [option for option in options if option in self.targets]:
                chosen[head] = found[0]
            elif head == "energy" or named:
                others = ", ".join(self._targets_of(head))
                remedy = f"give one of these as the variant: {others}" if others else f"it has no {head} head"
                raise ModelError(f"{self.name} has no target {options[0]!r}; {remedy}")
        return chosen

    def energy_variant(self, variants: Mapping[str, str | None]) -> str | None:
        """Such as "pbe0", or None for the plain energy. A fine-tuned model's only energy head needs no naming."""
        asked, heads = variants.get("energy"), self._targets_of("energy")
        return _bare_variant(heads[0] if asked is None and len(heads) == 1 else asked, HEADS["energy"])

    def _targets_of(self, head: str) -> list[str]:
        return [target for target in self.targets if target.partition("/")[0] in HEADS[head]]


def _bare_variant(variant: str | None, quantities: tuple[str, ...]) -> str | None:
    """A variant may be spelt as its whole target: "energy/pbe0" is "pbe0", and "energy" is no variant."""
    quantity, _, suffix = str(variant).partition("/")
    return (suffix or None) if quantity in quantities else variant


Shapes = Iterator[tuple[str, tuple[int, ...]]]


def weight_shapes(hypers: Hypers, elements: int, target: str) -> Shapes:
    """The name and shape of each weight that the energy `target` needs."""
    width = hypers.d_pet
    yield "edge_embedder.weight", (elements, width)
    for index in range(hypers.num_gnn_layers):
        layer = f"gnn_layers.{index}"
        yield from _linear(f"{layer}.edge_embedder", 4, width)
        if index:
            yield f"{layer}.neighbor_embedder.weight", (elements, width)
        yield from _sequence(f"{layer}.compress", (3 if index else 2) * width, width, width)
        for block in range(hypers.num_attention_layers):
            yield from _block(f"{layer}.trans.layers.{block}", hypers)
        if hypers.featurizer_type == "feedforward":
            yield from _norm(f"combination_norms.{index}", 2 * width, "LayerNorm")
            yield from _sequence(f"combination_mlps.{index}", 2 * width, 2 * width, width)
    for index in range(hypers.readouts):
        yield f"node_embedders.{index}.weight", (elements, hypers.d_node)
        for kind, inputs in (("node", hypers.d_node), ("edge", width)):
            yield from _sequence(f"{kind}_heads.{target}.{index}", inputs, hypers.d_head, hypers.d_head)
            yield from _linear(f"{kind}_last_layers.{target}.{index}.{target}___0", hypers.d_head, 1)


def _block(block: str, hypers: Hypers) -> Shapes:
    width, node = hypers.d_pet, hypers.d_node
    gates = 2 if hypers.activation == "SwiGLU" else 1
    yield from _linear(f"{block}.attention.input_linear", width, 3 * width)
    yield from _linear(f"{block}.attention.output_linear", width, width)
    yield from _norm(f"{block}.norm_attention", width, hypers.normalization)
    mlps = [("norm_mlp", "mlp", width, hypers.d_feedforward)]
    if node != width:
        yield from _linear(f"{block}.center_contraction", node, width)
        yield from _linear(f"{block}.center_expansion", width, node)
        mlps.append(("norm_center_features", "center_mlp", node, 2 * node))
    for norm, mlp, outer, hidden in mlps:
        yield from _norm(f"{block}.{norm}", outer, hypers.normalization)
        yield from _linear(f"{block}.{mlp}.w_in", outer, gates * hidden)
        yield from _linear(f"{block}.{mlp}.w_out", hidden, outer)


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    yield f"{name}.weight", (outputs, inputs)
    yield f"{name}.bias", (outputs,)


def _sequence(name: str, inputs: int, hidden: int, outputs: int) -> Shapes:
    yield from _linear(f"{name}.0", inputs, hidden)
    yield from _linear(f"{name}.2", hidden, outputs)


def _norm(name: str, width: int, kind: str) -> Shapes:
    yield f"{name}.weight", (width,)
    if kind == "LayerNorm":
        yield f"{name}.bias", (width,)
