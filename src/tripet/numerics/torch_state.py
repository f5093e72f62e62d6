"""Shield a computation from the caller's global torch settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Make FP32 products true FP32, whatever the caller set, and restore the settings afterwards."""
    backend = _matmul_settings(device)
    before = backend.fp32_precision
    backend.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        backend.fp32_precision = before


def is_fp32_exact(device: torch.device) -> bool:
    """Whether the caller's matmul precision leaves FP32 products true FP32."""
    return _matmul_settings(device).fp32_precision in ("none", "ieee")


def _matmul_settings(device: torch.device) -> Any:
    return torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
