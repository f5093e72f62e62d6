"""Read a metatrain checkpoint file."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tripet.checkpoint.archive import read_archive, read_tensor_map
from tripet.checkpoint.contents import HEADS, Checkpoint, Target, Tuning, digest_of, weight_shapes
from tripet.checkpoint.upgrade import upgrade
from tripet.errors import ModelError

NEWEST_VERSIONS = {"pet": 16, "llpr": 4}

TUNING_KEY, TUNING_VERSION = "tripet_tuning", 1
"""tripet's own entry in a PET file, which upstream ignores."""

_DIRECT_UNIT = re.compile(r"(eV\s*/\s*(A|Å|angstrom)(\^3)?)?", re.IGNORECASE)
"""A direct head in other units is left out, so asking for it is an error."""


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
        state = file.get("best_model_state_dict") or file.get("model_state_dict") or file["state_dict"]
        own = {key: value for key, value in state.items() if isinstance(value, Tensor) and not key.startswith("model.")}
        wrapped = _interpret(_best_epoch(file["wrapped_model_checkpoint"], state), name)
        return replace(wrapped, llpr=_copies(own), metadata=wrapped.metadata | _metadata(file))

    dataset = file["model_data"]["dataset_info"].state
    _require_unit("length", dataset["length_unit"], "angstrom", "a")
    elements = tuple(sorted(int(number) for number in dataset["_atomic_types"]))
    hypers, weights = upgrade(file, version, len(elements))
    targets = {}
    for index, (target, info) in enumerate(dataset["targets"].items()):
        quantity, scales = target.split("/")[0], partial(_scales, weights, target, index, len(elements))
        if quantity == "energy":
            _require_unit("energy", info.state["unit"], "eV")
            targets[target] = Target(scales(), _composition(weights, target, elements))
            for weight, shape in weight_shapes(hypers, len(elements), target):
                _check_weight(weight, weights[weight], shape)
        elif quantity in (*HEADS["forces"], *HEADS["stress"]) and _DIRECT_UNIT.fullmatch(info.state["unit"] or ""):
            targets[target] = Target(scales())
    return Checkpoint(
        name=name,
        hypers=hypers,
        elements=elements,
        weights=_copies(weights),
        targets=targets,
        rms_epsilon=torch.finfo(weights["edge_embedder.weight"].dtype).eps,
        covalent_radii=weights["additive_models.1.covalent_radii"].double() if hypers.zbl else None,
        tuning=_tuning(file[TUNING_KEY]) if TUNING_KEY in file else None,
        metadata=_metadata(file),
        stored_targets=digest_of(targets),
    )


def _tuning(record: dict[str, Any]) -> Tuning:
    if record["version"] > TUNING_VERSION:
        raise ModelError(f"its record of fine-tuning is of format {record['version']}; a newer tripet is needed")
    return Tuning(record["base_name"], record["base_fingerprint"], record["method"], tuple(record["elements"]))


def _metadata(file: dict[str, Any]) -> dict[str, str]:
    match getattr(file.get("metadata"), "state", None):
        case (str(text), _):
            return {file["architecture_name"]: text}
    return {}


def _best_epoch(wrapped: dict[str, Any], wrapper_state: dict[str, Any]) -> dict[str, Any]:
    """A wrapper that trained the network keeps the best epoch's in its own state, and wraps the last epoch's.

    Upstream lays over only the names that version 16 uses, so an older network stays as it was wrapped.
    """
    best = {key.removeprefix("model."): wrapper_state[key] for key in wrapper_state if key.startswith("model.backend.")}
    return wrapped | {"best_model_state_dict": wrapped["best_model_state_dict"] | best} if best else wrapped


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The originals are mapped from the file, which a training run may write again."""
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _require_unit(quantity: str, unit: str | None, *spellings: str) -> None:
    if unit and unit.lower() not in map(str.lower, spellings):
        raise ModelError(f"its {quantity} unit is {unit!r}; tripet runs models trained in {spellings[0]}")


def _check_weight(name: str, weight: Tensor, shape: tuple[int, ...]) -> None:
    if weight.shape != shape:
        raise ModelError(f"weight {name} has shape {tuple(weight.shape)}, where its hyperparameters imply {shape}")
    if not weight.sum().isfinite():
        raise ModelError(f"weight {name} is not finite")


def _scales(weights: dict[str, Tensor], target: str, index: int, elements: int) -> Tensor:
    if "scaler.scales" in weights:
        return weights["scaler.scales"][index].double().repeat(elements)
    rows, values = read_tensor_map(weights[f"scaler.{target}_scaler_buffer"])
    return torch.from_numpy(values[rows.argsort(), 0]).expand(elements).clone()


def _composition(weights: dict[str, Tensor], target: str, elements: tuple[int, ...]) -> Tensor:
    numbers, values = read_tensor_map(weights[f"additive_models.0.{target}_composition_buffer"])
    by_number = dict(zip(numbers.tolist(), values[:, 0].tolist(), strict=True))
    return torch.tensor([by_number[number] for number in elements], dtype=torch.float64)
