"""Read a metatrain checkpoint file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tripet.checkpoint.archive import read_archive, read_tensor_map
from tripet.checkpoint.contents import Checkpoint, EnergyTarget, weight_shapes
from tripet.checkpoint.upgrade import upgrade
from tripet.errors import ModelError

NEWEST_VERSIONS = {"pet": 16, "llpr": 4}


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        return _interpret(read_archive(path), path.name)
    except ModelError as error:
        raise ModelError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot load {path}: not laid out as a metatrain PET checkpoint ({error!r})") from error


def _interpret(file: Any, name: str) -> Checkpoint:
    architecture, version = file["architecture_name"], file.get("model_ckpt_version", 1)
    if architecture not in NEWEST_VERSIONS:
        raise ModelError(f"it holds a {architecture!r} model; tripet runs PET, alone or in an LLPR wrapper")
    if version > NEWEST_VERSIONS[architecture]:
        raise ModelError(
            f"it is {architecture.upper()} checkpoint version {version}, and this tripet reads versions up to "
            f"{NEWEST_VERSIONS[architecture]}; a newer tripet is needed"
        )
    if architecture == "llpr":
        return _interpret(file["wrapped_model_checkpoint"], name)

    dataset = file["model_data"]["dataset_info"].state
    _require_unit("length", dataset["length_unit"], "angstrom", "a")
    elements = tuple(sorted(int(number) for number in dataset["_atomic_types"]))
    hypers, weights = upgrade(file, version, len(elements))
    energies = {}
    for index, (target, info) in enumerate(dataset["targets"].items()):
        if target.split("/")[0] == "energy":
            _require_unit("energy", info.state["unit"], "eV")
            energies[target] = _energy_target(weights, target, index, elements)
            for weight, shape in weight_shapes(hypers, len(elements), target):
                _check_weight(weight, weights[weight], shape)
    return Checkpoint(
        name=name,
        hypers=hypers,
        elements=elements,
        weights=weights,
        energies=energies,
        rms_epsilon=torch.finfo(weights["edge_embedder.weight"].dtype).eps,
        covalent_radii=weights["additive_models.1.covalent_radii"].double() if hypers.zbl else None,
    )


def _require_unit(quantity: str, unit: str | None, *spellings: str) -> None:
    if unit and unit.lower() not in map(str.lower, spellings):
        raise ModelError(f"its {quantity} unit is {unit!r}; tripet runs models trained in {spellings[0]}")


def _check_weight(name: str, weight: Tensor, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise ModelError(f"weight {name} has shape {tuple(weight.shape)}, where its hyperparameters imply {shape}")
    if not weight.sum().isfinite():
        raise ModelError(f"weight {name} is not finite")


def _energy_target(weights: dict[str, Tensor], target: str, index: int, elements: tuple[int, ...]) -> EnergyTarget:
    if "scaler.scales" in weights:
        scale = weights["scaler.scales"][index].item()
    else:
        scale = read_tensor_map(weights[f"scaler.{target}_scaler_buffer"])[1].item()
    numbers, values = read_tensor_map(weights[f"additive_models.0.{target}_composition_buffer"])
    by_number = dict(zip(numbers.tolist(), values[:, 0].tolist(), strict=True))
    return EnergyTarget(scale, torch.tensor([by_number[number] for number in elements], dtype=torch.float64))
