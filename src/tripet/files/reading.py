"""Read structures from a file, or by a built-in name."""

import os
from collections.abc import Iterator

import ase.io
from ase import Atoms

from tripet.builtin import STRUCTURES


def read_structures(source: str | os.PathLike[str]) -> Iterator[Atoms]:
    """Every frame, one at a time."""
    yield from ase.io.iread(STRUCTURES.get(os.fspath(source), source), do_not_split_by_at_sign=True)


def read_structure(source: str | os.PathLike[str]) -> Atoms:
    """The last frame."""
    *_, atoms = read_structures(source)
    return atoms
