"""upet, as a peer to time against. Nothing else in tripet imports it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.writer import write_checkpoint


def is_installed() -> bool:
    return find_spec("upet") is not None


def upet_calculator(model: Checkpoint | Path, device: torch.device, variant: str | None = None) -> Any:
    from upet.ase import UPETCalculator

    with checkpoint_file(model) as path, warnings.catch_warnings(action="ignore"):
        variants = None if variant is None else {"energy": variant}
        return UPETCalculator(checkpoint_path=str(path), device=str(device), variants=variants)


@contextmanager
def checkpoint_file(model: Checkpoint | Path) -> Iterator[Path]:
    """A file that upet can load, written for the while if the model is a seeded one."""
    if isinstance(model, Path):
        yield model
        return
    with TemporaryDirectory() as folder:
        write_checkpoint(model, Path(folder) / "seeded.ckpt")
        yield Path(folder) / "seeded.ckpt"
