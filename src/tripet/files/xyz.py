"""Cut an XYZ file into frames for ASE to parse.

ASE's own reader indexes the whole file first, rewinds a compressed one at every frame, gives up at the first bad
frame, and takes a blank line for the end.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ase import Atoms
from ase.constraints import FixCartesian, dict2constraint
from ase.io.extxyz import key_val_str_to_dict, read_xyz
from ase.io.jsonio import decode

from tripet.errors import InputError

CONSTRAINTS_KEY = "ase_constraints"
"""Holds, as JSON, the constraints that a `move_mask` column cannot express."""

_SPELLINGS = {key.lower(): key for key in ("Lattice", "Properties", "pbc")}


@dataclass(frozen=True)
class FrameText:
    atom_count: int
    text: str

    def __len__(self) -> int:
        return self.atom_count

    def parse(self) -> Atoms:
        (atoms,) = read_xyz(io.StringIO(self.text), 0, properties_parser=_parse_comment)
        # ASE makes one constraint for each atom, and would loop over them at every step.
        by_mask = defaultdict(list)
        for constraint in atoms.constraints:
            if isinstance(constraint, FixCartesian):
                by_mask[tuple(constraint.mask)].extend(constraint.index)
        if by_mask:
            atoms.constraints = [FixCartesian(indices, mask) for mask, indices in by_mask.items() if any(mask)]
        atoms.constraints += map(dict2constraint, decode(atoms.info.pop(CONSTRAINTS_KEY, "[]"), always_array=False))
        return atoms


def split_frames(file: Iterable[str]) -> Iterator[FrameText]:
    lines = enumerate(file, start=1)
    number, line = next(lines, (0, ""))
    while line:
        if not line.strip():
            number, line = next(lines, (0, ""))
            continue
        if not line.strip().isdecimal():
            raise InputError(f"line {number} should be a frame's number of atoms, not {line.strip()[:40]!r}")
        count = int(line)
        frame = [line, *(text for _, text in islice(lines, count + 1))]
        if len(frame) < count + 2:
            raise InputError(f"line {number} announces {count} atoms, but the file ends after {len(frame[2:])}")
        number, line = next(lines, (0, ""))
        while line.lstrip().startswith("VEC"):
            frame.append(line)
            number, line = next(lines, (0, ""))
        yield FrameText(count, "".join(frame))


def _parse_comment(line: str) -> dict[str, Any]:
    """Free text stays text: ASE would read the word "charge" in a title as charge=True."""
    if "=" not in line:
        return {"comment": line}
    # In any other case ASE would not see these keys, and a crystal would pass for a molecule.
    line = re.sub(r"(?i)(?<!\S)(lattice|properties|pbc)(?=\s*=)", lambda key: _SPELLINGS[key[0].lower()], line)
    return key_val_str_to_dict(line)
