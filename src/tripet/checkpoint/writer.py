"""Write a model as a metatrain checkpoint of the newest version."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tripet.checkpoint import llpr
from tripet.checkpoint.archive import foreign, labels, tensor_map, write_archive
from tripet.checkpoint.contents import HEADS, Checkpoint, weight_shapes
from tripet.checkpoint.reader import NEWEST_VERSIONS, TUNING_KEY, TUNING_VERSION


class _Head(NamedTuple):
    """How metatrain describes a target."""

    quantity: str
    unit: str
    samples: str
    axes: tuple[str, ...]


_HEADS = {
    "energy": _Head("energy", "eV", "system", ()),
    "forces": _Head("force", "eV/A", "system atom", ("xyz",)),
    "stress": _Head("pressure", "eV/A^3", "system", ("xyz_1", "xyz_2")),
}

_NO_LONG_RANGE = {
    "enable": False,
    "use_ewald": False,
    "smearing": 1.4,
    "kspace_resolution": 1.33,
    "interpolation_nodes": 5,
}
"""metatrain's defaults, which it compares with its options before it trains a model further."""


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Replaces `path` atomically. `checkpoint.targets` gives the heads, with their scales and compositions."""
    dataset = _dataset_info(checkpoint)
    hypers = asdict(checkpoint.hypers) | {"long_range": _NO_LONG_RANGE}
    file = _file("pet", checkpoint, {"model_hypers": hypers, "dataset_info": dataset}, _state(checkpoint))
    if tuning := checkpoint.tuning:
        file[TUNING_KEY] = asdict(tuning) | {"version": TUNING_VERSION, "elements": list(map(int, tuning.elements))}
    tensors, members = dict[str, Tensor](), {}
    for target in checkpoint.targets:
        tensors |= llpr.upgraded(checkpoint.llpr, target)
        if (ensemble := tensors.get(llpr.ensemble_name(target))) is not None:
            members[target] = len(ensemble) // 3 ** len(_head(target).axes)
    if tensors:
        data = {"hypers": {"num_ensemble_members": members}, "dataset_info": dataset}
        file = _file("llpr", checkpoint, data, _stored(tensors, checkpoint)) | {"wrapped_model_checkpoint": file}
    write_archive(file, path)


def _file(architecture: str, checkpoint: Checkpoint, data: dict[str, Any], state: dict[str, Tensor]) -> dict[str, Any]:
    metadata = checkpoint.metadata.get(architecture)
    return {
        "architecture_name": architecture,
        "model_ckpt_version": NEWEST_VERSIONS[architecture],
        "metadata": metadata and _script_object(metadata, "metatomic.ModelMetadata"),
        "model_data": data,
        "epoch": None,
        "best_epoch": None,
        "model_state_dict": state,
        "best_model_state_dict": state,
    }


def _state(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Upstream wants exactly these entries, and takes the model's dtype from the second."""
    elements = list(checkpoint.elements)
    rows = torch.full((max(elements) + 1,), -1, device="cpu")
    rows[elements] = torch.arange(len(elements), device="cpu")
    network = _stored(_network(checkpoint), checkpoint)
    state = {"backend.species_to_species_index": rows} | {f"backend.{name}": value for name, value in network.items()}
    state |= {name: value for name, value in network.items() if name.startswith("system_conditioning.")}
    for module in ("additive_models.0", "scaler"):
        state[f"{module}.dummy_buffer"] = torch.zeros(1, dtype=checkpoint.dtype, device="cpu")
        state[f"{module}.model.type_to_index"] = rows
    if checkpoint.covalent_radii is not None:
        state["additive_models.1.species_to_index"] = rows.int()
        state["additive_models.1.covalent_radii"] = checkpoint.covalent_radii.to("cpu", checkpoint.dtype)
    for name, target in checkpoint.targets.items():
        if target.composition is not None:
            samples = labels("center_type", elements)
            state[f"additive_models.0.{name}_composition_buffer"] = _column(name, samples, target.composition)
        samples = labels("atomic_type", range(len(elements)) if "atom" in _head(name).samples else [-1])
        scales = target.scales[: len(samples)]
        # Inference reads the first of these, and training the other two, whose product it is.
        for kind, values in (("", scales), ("_per_target", scales), ("_per_property", torch.ones_like(scales))):
            state[f"scaler.{name}{kind}_scaler_buffer"] = _column(name, samples, values)
    return state


def _network(checkpoint: Checkpoint) -> dict[str, Tensor]:
    # A last layer is named after its target's one block, which is always block 0 here.
    block = re.compile(r"^(\w+_last_layers\.([^.]+)\.\d+)\.[^.]+")
    weights = {block.sub(r"\1.\2___0", name): value for name, value in checkpoint.weights.items()}
    names = [name for target in checkpoint.targets for name, _ in weight_shapes(checkpoint.hypers, 0, target)]
    names += [name for name in weights if name.startswith("system_conditioning.")]
    return {name: weights[name] for name in names}


def _stored(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Copies, since torch would store the whole of a tensor that one of these is a view of."""
    return {name: value.detach().to("cpu", checkpoint.dtype, copy=True).contiguous() for name, value in tensors.items()}


def _dataset_info(checkpoint: Checkpoint) -> Any:
    targets = {target: _target_info(target) for target in checkpoint.targets}
    state = {"length_unit": "angstrom", "_atomic_types": list(map(int, checkpoint.elements)), "targets": targets}
    return foreign("metatrain.utils.data.dataset.DatasetInfo", state)


def _target_info(target: str) -> Any:
    head = _head(target)
    block = _layout("", head.samples, head.axes) | {"properties": _properties(target)}
    if not head.axes:
        block |= _layout("gradients/positions/", "sample atom", _HEADS["forces"].axes)
        block |= _layout("gradients/strain/", "sample", _HEADS["stress"].axes)
    state = {
        "layout": _script_object(tensor_map(block), "metatensor.TensorMap"),
        "quantity": head.quantity,
        "unit": head.unit,
        "is_scalar": not head.axes,
        "is_cartesian": bool(head.axes),
        "is_spherical": False,
    }
    return foreign("metatrain.utils.data.target_info.TargetInfo", state)


def _layout(prefix: str, samples: str, axes: tuple[str, ...]) -> dict[str, np.ndarray]:
    """A block without samples."""
    members = {f"{prefix}values": np.empty((0, *[3] * len(axes), 1)), f"{prefix}samples": labels(samples)}
    return members | {f"{prefix}components/{index}": labels(axis, range(3)) for index, axis in enumerate(axes)}


def _column(target: str, samples: np.ndarray, values: Tensor) -> Tensor:
    column = np.array(values.tolist(), dtype=np.float64)[:, None]
    return tensor_map({"values": column, "samples": samples, "properties": _properties(target)})


def _properties(target: str) -> np.ndarray:
    return labels(target.partition("/")[0], [0])


def _head(target: str) -> _Head:
    return next(_HEADS[head] for head, names in HEADS.items() if target.partition("/")[0] in names)


def _script_object(state: Any, name: str) -> Any:
    return foreign("torch.ScriptObject", (state, f"__torch__.torch.classes.{name}"))
