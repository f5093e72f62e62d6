"""GROMACS's .gro files."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import islice

from ase import Atoms
from ase.io.gromacs import read_gromacs

from tripet.errors import InputError
from tripet.files.reading.elements import set_symbols, symbol_in_residue
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.text import open_text

_WITH_ELEMENTS = "write a PDB file with elements, as `gmx editconf -f topol.tpr -o new.pdb` does"


def read_frames(name: str) -> Iterator[Record]:
    """Yield each frame. ASE would take the whole file for one."""
    with open_text(name) as file:
        while "".join(head := list(islice(file, 2))).strip():
            count = int(head[1])
            if len(rest := list(islice(file, count + 1))) <= count:
                raise InputError(f"a frame announces {count} atoms and a box, but the file ends before that")
            yield partial(_frame, head + rest)


def _frame(lines: list[str]) -> Atoms:
    rows = lines[2:-1]
    if any(row[24:44:8] != "..." for row in rows):
        raise InputError(f"its positions do not have three decimals, in columns 21-44; {_WITH_ELEMENTS}")
    if len([*map(float, lines[-1].split())]) not in (3, 9):
        raise InputError("its last line is not a box of 3 or 9 numbers")
    atoms = read_gromacs(io.StringIO("".join(lines)))
    symbols = []
    for row in rows:
        residue, name = row[5:10].strip(), row[10:15].strip()
        if not (symbol := symbol_in_residue(name, residue)):
            raise InputError(f"the name {name} in the residue {residue} does not tell an element; {_WITH_ELEMENTS}")
        symbols.append(symbol)
    set_symbols(atoms, symbols)
    atoms.pbc = atoms.cell.any(axis=1)
    return atoms
