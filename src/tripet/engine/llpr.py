"""LLPR's statistics of a last layer, as a checkpoint holds them."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.llpr import ensemble_name, uncertainty_name, upgraded
from tripet.errors import MissingOutputError


class Llpr:
    """The last-layer statistics of one target."""

    def __init__(self, checkpoint: Checkpoint, target: str) -> None:
        self._checkpoint, self._target, self._key = checkpoint, target, uncertainty_name(target)
        self.exists = f"multiplier_{self._key}" in checkpoint.llpr

    @cached_property
    def whitening(self) -> Tensor:
        """The matrix W for which the uncertainty of a feature vector f is the length of f @ W."""
        if not self.exists:
            raise MissingOutputError(f"{self._checkpoint.name} has no uncertainty for {self._target}")
        factor = self._tensors[f"cholesky_{self._key}"].double()
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor), dtype=torch.float64), upper=False)
        return inverse.T * self._tensors[f"multiplier_{self._key}"].double()

    def deviations(self, components: int) -> Tensor:
        """(members, components, features): each ensemble member's last layer, less the members' mean."""
        if (weight := self._tensors.get(ensemble_name(self._target))) is None:
            raise MissingOutputError(f"{self._checkpoint.name} has no ensemble for {self._target}")
        members = weight.detach().double().unflatten(0, (-1, components))
        return members - members.mean(0)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return upgraded(self._checkpoint.llpr, self._target)


def has_energy_uncertainty(checkpoint: Checkpoint, variants: Mapping[str, str | None] | None) -> bool:
    return Llpr(checkpoint, checkpoint.select_targets(variants or {})["energy"]).exists
