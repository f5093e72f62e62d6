"""LLPR's uncertainty and ensembles for one structure. Members lie along the last axis."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import torch
from ase import Atoms
from torch.nn.functional import pad

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.core import Core
from tripet.engine.heads import DirectHead, Request
from tripet.engine.llpr import Llpr
from tripet.engine.results import Result
from tripet.errors import MissingOutputError, StructureError
from tripet.structures.voigt import to_voigt


class Ensembles:
    """A potential's `ensembles`. The function `run` computes one structure for one request."""

    def __init__(
        self, checkpoint: Checkpoint, targets: Mapping[str, str], core: Core, run: Callable[[Atoms, Request], Result]
    ) -> None:
        self._checkpoint, self._targets, self._core, self._run = checkpoint, targets, core, run
        self._energy = Llpr(checkpoint, targets["energy"])
        self._with_features: dict[str, Request] = {}

    def energy_uncertainty(self, atoms: Atoms, per_atom: bool = False) -> np.ndarray:
        result = self._run(atoms, self._uncertainty_request)
        return np.asarray(result.uncertainties if per_atom else result.uncertainty)[()]

    def energies(self, atoms: Atoms, per_atom: bool = False) -> np.ndarray:
        deviations = self._energy.deviations(1)[:, 0].numpy()
        result, features = self._result_and_features(atoms, "energy")
        if per_atom:
            return result.energies[:, None] + features @ deviations.T
        return result.energy + features.sum(axis=0) @ deviations.T

    def forces(self, atoms: Atoms, direct: bool = False) -> np.ndarray:
        """(atoms, 3, members): the gradients of the energy's members, or the direct head's own members."""
        if not direct:
            return np.stack([result.forces for result in self._members(atoms)], axis=-1)
        deviations = self._direct_deviations("forces", 3).numpy()
        result, features = self._result_and_features(atoms, "forces")
        members = np.einsum("af,mcf->acm", features, deviations) + result.forces[:, :, None]
        return members - members.mean(axis=0)

    def stress(self, atoms: Atoms, direct: bool = False) -> np.ndarray:
        """(6, members), in Voigt order."""
        if not direct:
            return np.stack([_stress_of(result) for result in self._members(atoms)], axis=-1)
        deviations = to_voigt(self._direct_deviations("stress", 9).mT.unflatten(-1, (3, 3))).numpy()
        result, features = self._result_and_features(atoms, "stress")
        return np.einsum("f,mfc->cm", features.sum(axis=0), deviations) + _stress_of(result)[:, None]

    @cached_property
    def _uncertainty_request(self) -> Request:
        return Request(gradients=False, whitening=self._energy.whitening.to(self._core.device))

    @cached_property
    def _member_layers(self) -> tuple[Request, torch.Tensor]:
        """A request whose seeds stand in for the energy's last layer, and each member's values for them."""
        mean, readouts = self._core.network.last_layers["energy"].detach()[:, 0], self._checkpoint.hypers.readouts
        deviations = self._energy.deviations(1).reshape(-1, readouts, len(mean) // readouts - 2)
        with self._core.backend.running():
            return Request(seeds={"energy": mean.clone()}), mean + pad(deviations, (0, 2)).flatten(1).to(mean)

    def _members(self, atoms: Atoms) -> list[Result]:
        """Run one step for each member. Changing the seeds in place lets all the steps replay one graph."""
        (request, members), results = self._member_layers, []
        for member in members:
            request.seeds["energy"].copy_(member)
            results.append(self._run(atoms, request))
        return results

    def _direct_deviations(self, head: str, components: int) -> torch.Tensor:
        if head not in self._targets:
            raise MissingOutputError(f"{self._checkpoint.name} has no direct {head} head, and so no ensemble of it")
        return Llpr(self._checkpoint, self._targets[head]).deviations(components)

    def _result_and_features(self, atoms: Atoms, head: str) -> tuple[Result, np.ndarray]:
        """What a head predicts without a gradient, and each atom's LLPR features for it."""
        if head not in self._with_features:
            names = [] if head == "energy" else [head]
            direct = {name: DirectHead.of(self._checkpoint, self._targets, name, self._core.device) for name in names}
            self._with_features[head] = Request(gradients=False, direct=direct, features=head)
        result = self._run(atoms, self._with_features[head])
        assert result.features is not None
        return result, result.features


def _stress_of(result: Result) -> np.ndarray:
    if result.stress is None:
        raise StructureError("stress is undefined, because the cell has no volume")
    return result.stress
