"""What a measurement ran on."""

import platform
from importlib import metadata
from typing import Any

import torch

import tripet

_PACKAGES = ("torch", "triton", "ase", "numpy", "upet")


def describe(device: str | torch.device) -> dict[str, Any]:
    """The device, the host and the versions of the packages that matter, as JSON-ready values."""
    description: dict[str, Any] = {"device": f"CPU ({platform.machine()})", "threads": torch.get_num_threads()}
    if torch.device(device).type == "cuda":
        card = torch.cuda.get_device_properties(device)
        description |= {
            "device": card.name,
            "compute_capability": f"{card.major}.{card.minor}",
            "memory_gib": round(card.total_memory / 2**30, 1),
        }
    installed = {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}
    return description | {"python": platform.python_version(), "tripet": tripet.__version__} | installed
