"""Launch kernels, or only compile them, and describe the card that they are for."""

import gc
import hashlib
import os
import sys
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
import triton

import tripet
from tripet.numerics.selection import capability_of

_mode: ContextVar[Literal["run", "compile", "skip"]] = ContextVar("mode", default="run")

_variants: dict[Hashable, Any] = {}
"""How to launch a compiled kernel, by the `variant` that it was first launched with."""

_MOST_VARIANTS = 4096


@dataclass(frozen=True)
class Card:
    device: torch.device
    capability: int
    multiprocessors: int
    runs_gluon: bool = False
    """Whether Hopper's own product kernel works; see `tripet.backends.kernels.products.multiply.probed_card`."""

    @property
    def early_start(self) -> dict[str, bool]:
        """The option to launch a kernel with, if it calls `follow_the_last_kernel`."""
        return {"launch_pdl": self.capability == 90}

    @staticmethod
    @cache
    def of(device: torch.device) -> "Card":
        if device.type == "cpu":  # Triton's interpreter
            return Card(device, capability=0, multiprocessors=1)
        return Card(device, capability_of(device), torch.cuda.get_device_properties(device).multi_processor_count)


@cache
def code_version() -> str:
    """A string that identifies the kernels. It hashes their source, since a checkout keeps its version number."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))
    return f"tripet {tripet.__version__}, triton {triton.__version__}, torch {torch.__version__}, {digest.hexdigest()}"


def ceil_div(count: int, size: int) -> int:
    """`triton.cdiv` takes microseconds on the host, which add up over a step's launches."""
    return -(-count // size)


def launch(kernel: Any, programs: int, *arguments: Any, variant: Hashable = None, **options: Any) -> None:
    """Triton takes longer to find a compiled kernel than to launch it. A `variant` stands in for that search.

    It must determine the kernel, the card, the options and all that Triton specialises on: the arguments' types,
    constants and alignments, and whether an integer is 1 or a multiple of 16.
    """
    mode = _mode.get()
    if mode == "run" and (known := _variants.get(variant)):
        run, current_stream, handles = known
        run(programs, 1, 1, current_stream(), *handles, *arguments)
    elif mode != "skip":
        compiled = kernel.run(*arguments, grid=(programs,), warmup=mode == "compile", enable_fp_fusion=True, **options)
        if variant is not None and mode == "run" and compiled:  # The interpreter compiles nothing.
            _remember(variant, compiled)


def _remember(variant: Hashable, compiled: Any) -> None:
    """This is how torch's own compiler launches Triton's kernels: without metadata for profilers, or their hooks."""
    if len(_variants) >= _MOST_VARIANTS:
        _variants.clear()
    driver = triton.runtime.driver.active
    current_stream = partial(driver.get_current_stream, driver.get_current_device())
    _variants[variant] = compiled.run, current_stream, (compiled.function, compiled.packed_metadata, None, None, None)


@contextmanager
def launches(mode: Literal["run", "compile", "skip"]) -> Iterator[None]:
    """A context that sets what `launch` does."""
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Within it, a launch runs nothing, and compiles its kernel on another core."""
    # Before 3.11.8, ast.parse fails if a garbage collection lets another thread parse meanwhile (CPython gh-106905).
    if pauses_collection := gc.isenabled() and sys.version_info < (3, 11, 8):
        gc.disable()
    try:
        with (
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
            triton.AsyncCompileMode(pool),
            launches("compile"),
        ):
            yield
    finally:
        if pauses_collection:
            gc.enable()
