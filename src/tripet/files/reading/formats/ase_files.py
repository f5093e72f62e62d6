"""ASE's trajectories and databases."""

import io
from collections.abc import Iterator
from typing import IO

import ase.db
import ase.io
from ase import Atoms

from tripet.errors import InputError
from tripet.files.reading.formats.text import CONVERT, read_text


def read_trajectory(name: str) -> Iterator[Atoms]:
    return ase.io.iread(name, format="traj", do_not_split_by_at_sign=True)


def read_database(name: str) -> Iterator[Atoms]:
    return _rows(name, "aselmdb" if name.endswith("aselmdb") else "db")


def read_json(name: str) -> Iterator[Atoms]:
    if '"ids"' not in (text := read_text(name)):
        raise InputError(f"it is not one of ASE's JSON databases; {CONVERT}")
    return _rows(io.StringIO(text), "json")


def _rows(source: str | IO[str], kind: str) -> Iterator[Atoms]:
    """Yield a database's structures. `ase.io` would drop each row's keys and data, which hold its charge and spin."""
    for row in ase.db.connect(source, type=kind, serial=True, use_lock_file=False).select():
        atoms = row.toatoms()
        atoms.info |= {**row.data, **row.key_value_pairs}
        yield atoms
