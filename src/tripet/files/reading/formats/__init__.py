"""Which format a file is in, and the reader for it.

Libraries do most of the parsing. Each module here rewrites, or refuses, the input that its library would misread.
"""

import re
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

from ase import Atoms
from ase.io.formats import UnknownFileTypeError, filetype, get_compression, get_ioformat

from tripet.errors import InputError
from tripet.files.reading.formats.text import CONVERT, open_text
from tripet.files.reading.formats.xyz import FrameText, split_frames

Record: TypeAlias = Atoms | FrameText | Callable[[], Atoms]
"""What a format's reader yields. A callable parses one frame later, so that a bad frame does not end the file."""

# Each format's reader, by ASE's name for the format. Its module is imported only when a file needs it.
_READERS = {
    "aims": "aims.read_geometry",
    "castep-cell": "castep.read_cell",
    "castep-geom": "castep.read_trajectory",
    "castep-md": "castep.read_trajectory",
    "cif": "cif.read_blocks",
    "cp2k-restart": "cp2k.read_restart",
    "db": "ase_files.read_database",
    "espresso-in": "espresso.read_input",
    "espresso-out": "espresso.read_output",
    "gromacs": "gromacs.read_frames",
    "json": "ase_files.read_json",
    "lammps-data": "lammps.read_data",
    "lammps-dump-text": "lammps.read_dump",
    "mol": "sdf.read_molecules",
    "proteindatabank": "pdb.read_models",
    "sdf": "sdf.read_molecules",
    "traj": "ase_files.read_trajectory",
    "vasp": "poscar.read_poscar",
    "vasp-out": "outcar.read_outcar",
    "vasp-xdatcar": "vasp_runs.read_xdatcar",
    "vasp-xml": "vasp_runs.read_vasprun",
}
# A suffix decides before the contents and the rest of the name, so POSCAR.cif is a CIF.
_SUFFIXES = {
    **dict.fromkeys((".xyz", ".extxyz", ".exyz"), "extxyz"),
    **dict.fromkeys((".cif", ".mmcif", ".mcif"), "cif"),
    **dict.fromkeys((".pdb", ".ent"), "proteindatabank"),
    **dict.fromkeys((".vasp", ".poscar"), "vasp"),
    **{".gro": "gromacs", ".sdf": "sdf", ".mol": "mol", ".traj": "traj", ".db": "db", ".json": "json"},
}
_CONTENTS = {
    r"\A\s*ITEM: (TIMESTEP|UNITS|TIME)": "lammps-dump-text",
    r"(?s)\A\s*vasp\.\d.*^ POTCAR:": "vasp-out",
    r"^\s*Program PWSCF": "espresso-out",
    r"(?i)^\s*&system\b": "espresso-in",
    r"\d\s+(xlo\s+xhi|avec)\b": "lammps-data",
}
_NAMES = {
    r"^(poscar|contcar)": "vasp",
    "outcar": "vasp-out",
    "xdatcar": "vasp-xdatcar",
    r"\.(data|lmp)$|^data(\.|$)": "lammps-data",
}
_FOLDER_NAMES = (r"^(poscar|contcar)", r"\.(data|lmp|cell)$")


def read_records(name: str) -> Iterator[Record]:
    kind = _format_of(name)
    if kind == "extxyz":
        with open_text(name) as file:
            yield from split_frames(file)
    elif kind in _READERS:
        module, reader = _READERS[kind].split(".")
        yield from getattr(import_module(f"{__name__}.{module}"), reader)(name)
    else:
        raise InputError(f"its format, {get_ioformat(kind).description}, is not supported; {CONVERT}")


def is_named_as_structures(name: str) -> bool:
    """Whether a file in a folder is to be read."""
    plain = Path(get_compression(name)[0].lower())
    return plain.suffix in _SUFFIXES or any(re.search(pattern, plain.name) for pattern in _FOLDER_NAMES)


def _format_of(name: str) -> str:
    plain = Path(get_compression(name)[0].lower())
    if plain.suffix in _SUFFIXES:
        return _SUFFIXES[plain.suffix]
    with open_text(name) as file:
        head = file.read(20_000)
    for patterns, text in ((_CONTENTS, head), (_NAMES, plain.name)):
        for pattern, kind in patterns.items():
            if re.search(pattern, text, re.MULTILINE):
                return kind
    try:
        kind = get_ioformat(filetype(name)).name
    except UnknownFileTypeError:
        kind = ""
    # ASE takes any .out file for pw.x's.
    if kind in ("", "espresso-out"):
        raise InputError(f"its name does not tell its format (.xyz, .cif, .pdb, POSCAR, ...); rename it, or {CONVERT}")
    return kind
