"""What a step is asked for, and the outputs that are linear in pooled features: direct heads and LLPR's uncertainty.

Pooled features are (atoms, readouts, node width + edge width + 2); see `Ops.read_out`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.errors import MissingOutputError
from tripet.model.network import BACKBONE, Network
from tripet.ops.protocol import Pairs
from tripet.structures.output_buffer import FORCE, STRESS, UNCERTAINTY, OutputBuffer


@dataclass(frozen=True)
class DirectHead:
    """Forces or stress, predicted in place of a gradient."""

    scales: Tensor
    """The factor on the head's output for each element."""
    is_variant: bool

    @staticmethod
    def of(checkpoint: Checkpoint, targets: Mapping[str, str], head: str, device: torch.device) -> "DirectHead":
        if head not in targets:
            raise MissingOutputError(f"{checkpoint.name} has no direct {head} head for {targets['energy']}")
        return DirectHead(checkpoint.targets[targets[head]].scales[:, None].to(device), "/" in targets[head])


@dataclass(frozen=True, eq=False)
class Request:
    """What one step computes. Each request has CUDA graphs of its own, so callers keep theirs."""

    gradients: bool = True
    direct: Mapping[str, DirectHead] = field(default_factory=dict)
    whitening: Tensor | None = None
    """LLPR's whitening matrix, if the energy's uncertainty is wanted."""
    features: str | None = None
    """The head whose pooled features are wanted as an output, or `BACKBONE`."""
    seeds: Mapping[str, Tensor] = field(default_factory=dict)
    """The seeds of the backward pass by head, if it is not to differentiate the energy; see `Core.seeded`."""

    @property
    def pooled(self) -> list[str]:
        return [name for name in (*self.direct, self.whitening is not None and "energy", self.features) if name]

    def apply_heads(
        self, pairs: Pairs, pooled: Mapping[str, Tensor], buffer: OutputBuffer, network: Network[Any]
    ) -> Tensor | None:
        """Write the per-atom outputs. Gives each structure's whitened features, whose length is its uncertainty."""
        elements, whitened = pairs.checked.element_rows, None
        per_atom = buffer.per_atom[: len(elements)]
        for name, head in self.direct.items():
            predicted = pooled[name].flatten(1).double() @ network.last_layers[name].detach()
            predicted *= head.scales.index_select(0, elements)
            # Multiplying by zero keeps the gradient's NaN, which marks two atoms at one point.
            per_atom[:, FORCE if name == "forces" else STRESS].mul_(0).add_(predicted)
        if self.whitening is not None:
            by_atom = pooled["energy"][:, :, :-2].double().flatten(1) @ self.whitening
            torch.linalg.vector_norm(by_atom, dim=1, out=per_atom[:, UNCERTAINTY])
            whitened = pairs.sum_by_structure(by_atom)
        if self.features and buffer.features is not None:
            # LLPR's features go readout by readout. The backbone's have all the nodes' first, as upstream's do.
            features = pooled[self.features][:, :, :-2]
            pieces = features.tensor_split([network.hypers.d_node], dim=2) if self.features == BACKBONE else [features]
            buffer.features[: len(per_atom)] = torch.cat([piece.flatten(1) for piece in pieces], dim=1)
            buffer.features[len(per_atom) :].zero_()
        return whitened

    def add_to_heads(self, per_atom: Tensor, rows: Tensor, pairs: Pairs) -> None:
        """Add a term's energies, forces and virials to those that the direct heads have written."""
        if (head := self.direct.get("stress")) and head.is_variant:  # `finish` will not divide by the volume.
            volumes = pairs.checked.volumes
            structures = pairs.checked.structures.clamp(max=len(volumes) - 1)
            rows[:, STRESS] /= torch.where(volumes > 0, volumes, 1).index_select(0, structures)[:, None]
        per_atom += rows

    def finish(self, pairs: Pairs, whitened: Tensor | None, buffer: OutputBuffer) -> None:
        checked, system = pairs.checked, pairs.system
        if "forces" in self.direct:
            forces = buffer.per_atom[: len(checked.structures), FORCE]
            means = pairs.sum_by_structure(forces) / system.starts.diff()[:, None]
            forces -= means.index_select(0, checked.structures.clamp(max=len(means) - 1))
        if whitened is not None:
            torch.linalg.vector_norm(whitened, dim=1, out=buffer.per_structure[: len(system.cells), UNCERTAINTY])
        divisors = checked.volumes
        if head := self.direct.get("stress"):
            # metatrain trains a variant's stress without the volume. Other stress heads need three periodic axes.
            divisors = divisors.sign() if head.is_variant else divisors * system.periodic.all(dim=1)
        pairs.finish(buffer, divisors)
