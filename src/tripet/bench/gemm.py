"""Time single products at PET's shapes, from FP32 inputs, and measure their errors against float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tripet
from tripet.bench.timing import seconds, time_calls
from tripet.numerics.precisions import PRECISIONS
from tripet.numerics.selection import supports_kernels
from tripet.numerics.torch_state import exact_arithmetic

# (rows, depth, width): the S model's layers on 17,280 atoms of water, and its widest edge layer on 192.
GPU_SHAPES = ((409600, 256, 1024), (409600, 512, 256), (409600, 256, 256), (17280, 1024, 4096), (4608, 256, 1024))
CPU_SHAPES = ((4608, 256, 1024), (192, 1024, 4096))

_CHECKED_ROWS = 2048
_CALLS_PER_SAMPLE = 4


def run_gemm(device: torch.device, budget: float) -> Iterator[dict[str, Any]]:
    """On a CPU the split schemes are emulated, so they get errors and no times."""
    native = "cuBLAS fp32" if device.type == "cuda" else "torch fp32"
    methods: dict[str, Callable[[Tensor, Tensor], Tensor]] = {native: torch.matmul}
    if device.type == "cpu" or supports_kernels(device):
        schemes = (name for name, precision in PRECISIONS.items() if not precision.is_native)
        methods |= {name: partial(tripet.matmul, precision=name) for name in schemes}
    if supports_kernels(device):
        from tripet.backends.kernels.products.builtin_tf32x3 import builtin_tf32x3

        methods["Triton's tf32x3"] = builtin_tf32x3
    generator = torch.Generator(device).manual_seed(0)
    for rows, depth, width in GPU_SHAPES if device.type == "cuda" else CPU_SHAPES:
        a, weight = (torch.randn(size, depth, generator=generator, device=device) for size in (rows, width))
        exact = a[:_CHECKED_ROWS].double() @ weight.double().T
        for name, method in methods.items():
            with exact_arithmetic(device):
                row = {"shape": [rows, depth, width], "method": name} | _errors(method(a, weight.T), exact)
                if device.type == "cuda" or name == native:
                    milliseconds = _milliseconds(partial(method, a, weight.T), device, budget)
                    row |= {"ms": milliseconds, "tflops": 2e-9 * rows * depth * width / milliseconds}
            yield row


def _errors(product: Tensor, exact: Tensor) -> dict[str, Any]:
    """Relative to the exact product's RMS. A negative bias shrinks results."""
    error, size = product[: len(exact)] - exact, exact.square().mean().sqrt()
    errors = {
        "rms_error": error.square().mean().sqrt(),
        "max_error": error.abs().max(),
        "bias": (error * exact).mean() / size,
    }
    return {name: (value / size).item() for name, value in errors.items()}


def _milliseconds(product: Callable[[], Tensor], device: torch.device, budget: float) -> float:
    def sample() -> None:
        for _ in range(_CALLS_PER_SAMPLE):
            product()

    return time_calls(lambda: seconds(sample, device), budget, warm_up=1)["median_ms"] / _CALLS_PER_SAMPLE
