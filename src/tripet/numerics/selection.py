"""Turn a user's `device` and `precision` into what will run. Nothing is swapped for what was asked."""

from importlib.util import find_spec

import torch

from tripet.errors import InputError
from tripet.numerics.precisions import Precision, named_precision


def select_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"unknown device {device!r}; use cpu, cuda or cuda:N") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise InputError(f"device {device!r} is not supported; use cpu, cuda or cuda:N")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device {device!r} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def select_precision(name: str, device: torch.device) -> Precision:
    obstacle = _kernel_obstacle(device) if device.type == "cuda" else None
    if name == "auto":
        name = "fp16x3" if device.type == "cuda" and not obstacle else "fp32"
    precision = named_precision(name)
    if obstacle and not precision.is_native:
        raise InputError(f"precision {name} on a GPU needs {obstacle}; fp32 and fp64 run without")
    return precision


def _kernel_obstacle(device: torch.device) -> str | None:
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "compute capability 8.0 or higher"
    return None if find_spec("triton") else "the triton package"
