"""Turn a user's `device` and `precision` into what will run. Nothing is swapped for what was asked."""

from functools import cache
from importlib.util import find_spec

import torch

from tripet.errors import InputError
from tripet.numerics.precisions import named_precision
from tripet.numerics.strategy import Arithmetic, tensor_rate

_HAS_TRITON = find_spec("triton") is not None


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


def select_arithmetic(precision: str, strategy: str | None, device: torch.device) -> Arithmetic:
    has_kernels = supports_kernels(device)
    strategy = strategy or ("performant" if precision == "auto" else "eager")
    chosen = named_precision(("fp16x3" if has_kernels else "fp32") if precision == "auto" else precision)
    if device.type == "cuda" and not has_kernels and not chosen.is_native:
        raise InputError(
            f"precision {precision} on a GPU needs an NVIDIA card of compute capability 8.0 or higher and the triton "
            "package; fp32 and fp64 run without"
        )
    rate = tensor_rate(capability_of(device), torch.cuda.get_device_name(device)) if has_kernels else 0.0
    return Arithmetic(chosen, strategy, rate)


@cache
def capability_of(device: torch.device) -> int:
    """NVIDIA's compute capability times 10, or 0. torch on ROCm calls an AMD card "cuda" too, and gives it a number."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    major, minor = torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
    return 10 * major + minor


def supports_kernels(device: torch.device) -> bool:
    return capability_of(device) >= 80 and _HAS_TRITON
