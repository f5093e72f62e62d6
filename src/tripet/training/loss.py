"""The loss, in metatrain's units, so that its weights and learning rates carry over."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.heads import DirectHead
from tripet.structures.system import System
from tripet.structures.voigt import from_voigt
from tripet.training.dataset import Labels
from tripet.training.settings import TrainingSettings

_HUBER_WIDTH = 0.01
"""In units of the model's scale. Smaller errors count by their squares, and larger ones by their sizes."""

_PENALTIES: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": partial(functional.smooth_l1_loss, beta=_HUBER_WIDTH),
}


class Predictions(NamedTuple):
    """The model's answers for a system, and what the loss needs to know of it."""

    system: System
    volumes: Tensor
    element_rows: Tensor
    by_gradient: Labels
    direct: dict[str, Tensor]
    """The direct heads' outputs before their scales: each atom's force, and each structure's sum for the stress."""


class Loss:
    """The weighted sum of the mean penalties of a batch's errors, each in units of its head's scale.

    The errors are those of the energy and of the virial, both per atom, and those of the forces. A direct head adds
    its own forces' or stress's, with the same weight.
    """

    def __init__(
        self, checkpoint: Checkpoint, targets: Mapping[str, str], settings: TrainingSettings, device: torch.device
    ) -> None:
        self._settings, self._scale = settings, checkpoint.targets[targets["energy"]].scales[0].item()
        self.direct = {head: DirectHead.of(checkpoint, targets, head, device) for head in targets if head != "energy"}

    def __call__(self, predicted: Predictions, labels: Labels, counts: Tensor) -> Tensor:
        """One piece's share of the loss. `counts` are those of the whole batch's labels."""
        (system, volumes, element_rows, given, direct), settings = predicted, self._settings
        sizes, volumes = system.starts.diff().clamp(min=1).double(), volumes[:, None]
        energies = [(given.energies - labels.energies) / (sizes * self._scale)]
        forces = [(given.forces - labels.forces) / self._scale]
        stresses = [(given.stresses - labels.stresses) * (volumes / (sizes[:, None] * self._scale))]
        if head := self.direct.get("forces"):
            forces.append(direct["forces"] - labels.forces / head.scales[element_rows])
        if head := self.direct.get("stress"):
            # See `Request.finish` for how its sum becomes a stress.
            errors = direct["stress"] / (1 if head.is_variant else torch.where(volumes > 0, volumes, 1))
            errors = errors - labels.stresses / head.scales[0]
            stresses.append(torch.where(system.periodic.all(1, keepdim=True), errors, torch.nan))
        weights = settings.energy_weight, settings.forces_weight, settings.stress_weight
        terms = zip((energies, forces, map(from_voigt, stresses)), weights, counts.clamp(min=1), strict=True)
        return torch.stack([weight / count * sum(map(self._penalty, errors)) for errors, weight, count in terms]).sum()

    def _penalty(self, errors: Tensor) -> Tensor:
        errors = torch.where(errors.isnan(), 0, errors)
        return _PENALTIES[self._settings.loss](errors, torch.zeros_like(errors), reduction="sum")
