"""Bring the hyperparameters and weight names of any PET checkpoint version up to version 16."""

import re
from dataclasses import fields
from typing import Any

from torch import Tensor

from tripet.checkpoint.contents import Hypers
from tripet.errors import ModelError

# What a file older than each version means when it lacks these keys.
_IMPLIED_BEFORE: dict[int, dict[str, Any]] = {
    8: {
        "normalization": "LayerNorm",
        "activation": "SiLU",
        "transformer_type": "PostLN",
        "featurizer_type": "residual",
    },
    10: {"num_neighbors_adaptive": None, "cutoff_function": "Cosine"},
    12: {"adaptive_cutoff_method": "grid"},
}
_LARGE_SCALE = {
    "normalization": "RMSNorm",
    "activation": "SwiGLU",
    "transformer_type": "PreLN",
    "featurizer_type": "feedforward",
}
_RENAMED_IN_8 = (
    (r"^embedding\.", "edge_embedder."),
    (r"^node_embedding\.", "node_embedders.0."),
    (r"^gnn_layers\.(\d+)\.node_embedder\.", r"node_embedders.\1."),
    (r"^combination_rmsnorms\.", "combination_norms."),
    (r"\.mlp\.0\.", ".mlp.w_in."),
    (r"\.mlp\.3\.", ".mlp.w_out."),
)
ELEMENT_TABLE = re.compile(r"(edge_embedder|node_embedders\.\d+|gnn_layers\.\d+\.neighbor_embedder)\.weight")


def upgrade(file: dict[str, Any], version: int, elements: int) -> tuple[Hypers, dict[str, Tensor]]:
    last, best = file.get("model_state_dict") or {}, file.get("best_model_state_dict") or {}
    large_scale = version < 8 and "node_embedding.weight" in last
    state = last if large_scale or (not best and version <= 5) else best
    if not state:
        raise ModelError("it has no best_model_state_dict, which holds the weights for inference")
    weights = {name.removeprefix("backend."): value for name, value in state.items() if isinstance(value, Tensor)}
    weights = _merge_lora(weights, state.get("finetune_config") or last.get("finetune_config") or {})
    if version < 8:
        weights = {_renamed(name): value for name, value in weights.items()}
        weights |= {name: value[:elements] for name, value in weights.items() if ELEMENT_TABLE.fullmatch(name)}
    return _hypers(file["model_data"]["model_hypers"], version, large_scale), weights


def _hypers(stored: dict[str, Any], version: int, large_scale: bool) -> Hypers:
    if stored.get("long_range", {}).get("enable"):
        raise ModelError("it is a long-range model; tripet runs only short-range PET")
    values = {"d_node": stored["d_pet"], "cutoff_width_adaptive": stored["cutoff_width"]}
    for since, implied in _IMPLIED_BEFORE.items():
        if version < since:
            values |= implied
    values |= stored
    if large_scale:
        values |= _LARGE_SCALE | {"d_node": 4 * stored["d_pet"], "d_feedforward": 2 * stored["d_pet"]}
    return Hypers(**{field.name: values[field.name] for field in fields(Hypers) if field.name in values})


def _renamed(name: str) -> str:
    for old, new in _RENAMED_IN_8:
        name = re.sub(old, new, name)
    return name


def _merge_lora(weights: dict[str, Tensor], finetuning: dict[str, Any]) -> dict[str, Tensor]:
    config = finetuning.get("config") or {}
    merged = dict(weights)
    for layer in [name.removesuffix(".lora_A.weight") for name in weights if name.endswith(".lora_A.weight")]:
        down, up = merged.pop(f"{layer}.lora_A.weight").double(), merged.pop(f"{layer}.lora_B.weight").double()
        update = config.get("alpha", 8) / config.get("rank", 4) * up @ down
        merged[f"{layer}.weight"] = merged.pop(f"{layer}.linear.weight").double() + update
        merged[f"{layer}.bias"] = merged.pop(f"{layer}.linear.bias")
    return merged
