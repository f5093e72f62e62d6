"""Fit LLPR's uncertainty and ensemble for an energy head, by metatrain's default method."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.llpr import cholesky, ensemble_name, uncertainty_name
from tripet.engine.potential import Potential, load
from tripet.errors import InputError


def fit_llpr(
    checkpoint: Checkpoint,
    training: Sequence[Atoms],
    validation: Sequence[Atoms],
    validation_energies: np.ndarray,
    members: int,
    seed: int,
    **load_options: Any,
) -> dict[str, Tensor]:
    """A checkpoint's `llpr`, for the energy that `load_options` choose. With 0 members it has no ensemble.

    It takes the place of all the old tensors: other heads' describe features that tuning has changed.
    """
    labelled = [
        index for index, atoms in enumerate(validation) if len(atoms) and np.isfinite(validation_energies[index])
    ]
    if not labelled or not any(map(len, training)):
        raise InputError("an uncertainty needs training structures, and validation structures that have an energy")
    potential = load(checkpoint, **load_options)
    target = checkpoint.select_targets(potential.options.variants or {})["energy"]
    readouts, kinds = range(checkpoint.hypers.readouts), ("node", "edge")
    layers = (checkpoint.last_layer(target, kind, k) for k in readouts for kind in kinds)
    mean = torch.cat([checkpoint.weights[f"{layer}.weight"].detach().cpu().double() for layer in layers], dim=1)

    covariance = mean.new_zeros(mean.numel(), mean.numel())
    for features, _, sizes in _batches(potential, (atoms for atoms in training if len(atoms))):
        covariance += (features / sizes).T @ (features / sizes)
    # Rounding first makes the ridge as large as that of metatrain, which solves with the factor in this dtype.
    factor = cholesky(covariance.to(checkpoint.dtype)).double()

    labels, ratios = iter(validation_energies[labelled]), 0.0
    for features, energies, _ in _batches(potential, (validation[index] for index in labelled)):
        lengths = torch.linalg.solve_triangular(factor, features.T, upper=False).norm(dim=0).numpy()
        ratios += np.sum(abs(energies - np.fromiter(labels, float, len(energies))) / lengths)
    # A normal distribution's width is this many times its mean absolute value.
    multiplier = math.sqrt(math.pi / 2) * float(ratios) / len(labelled)

    fitted = {"covariance": covariance, "cholesky": factor, "multiplier": mean.new_full((1,), multiplier)}
    tensors = {f"{kind}_{uncertainty_name(target)}": value for kind, value in fitted.items()}
    if members:
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal((members, len(factor))))
        shifts = torch.linalg.solve_triangular(factor, noise, upper=False, left=False)
        tensors[ensemble_name(target)] = mean + multiplier * shifts
    return {name: value.to(checkpoint.dtype) for name, value in tensors.items()}


def _batches(potential: Potential, structures: Iterable[Atoms]) -> Iterator[tuple[Tensor, np.ndarray, Tensor]]:
    """For each batch, its structures' summed features, their energies, and a column of their sizes."""
    for group, results in potential.last_layer_features(structures):
        features = np.stack([np.asarray(result.features, np.float64).sum(axis=0) for result in results])
        sizes = np.array([[len(atoms)] for atoms in group])
        yield torch.from_numpy(features), np.array([result.energy for result in results]), torch.from_numpy(sizes)
