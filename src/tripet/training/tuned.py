"""The model that a fine-tuning gives: its heads, its uncertainty, and its errors."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.llpr import upgraded
from tripet.checkpoint.writer import write_checkpoint
from tripet.errors import InputError


@dataclass(frozen=True)
class TunedModel(Checkpoint):
    """`tripet.load` takes it as it is."""

    errors_before: dict[str, float] = field(default_factory=dict)
    """Mean absolute errors on the validation set: "energy" in eV/atom, "forces" in eV/Å, and "stress" in GPa."""
    errors_after: dict[str, float] = field(default_factory=dict)
    change_elsewhere: float | None = None
    """The relative change of the forces on elements that the data lacked, if the model has any."""
    summary: str = field(default="", repr=False)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        if Path(path).exists() and not overwrite:
            raise InputError(f"{path} exists; pass overwrite=True to replace it")
        write_checkpoint(self, Path(path))


def with_weights(
    start: Checkpoint, weights: dict[str, Tensor], trained: Collection[str], unchanged: Collection[str]
) -> Checkpoint:
    """With only these targets. Of the uncertainties, only those of the `unchanged` ones still hold."""
    stored = {name: value.to("cpu", start.dtype) for name, value in weights.items() if value.is_floating_point()}
    targets = {name: target for name, target in start.targets.items() if name in trained or name in unchanged}
    llpr = {name: value for target in unchanged for name, value in upgraded(start.llpr, target).items()}
    return replace(start, weights=start.weights | stored, targets=targets, llpr=llpr)
