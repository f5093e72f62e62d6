"""VASP's OUTCAR, read line by line.

ASE's reader mixes machine-learned steps with computed ones, and fails on a step without forces, on numbers that touch,
and on lines that hold no label, such as the eigenvalues.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io.vasp_parsers.vasp_outcar_parsers import convert_vasp_outcar_stress

from tripet.errors import InputError
from tripet.files.labels.names import SCF_CONVERGED
from tripet.files.reading.elements import set_symbols, symbols_of_labels
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.poscar import read_poscar
from tripet.files.reading.formats.text import extract, fixed_point_numbers, open_text, read_text
from tripet.files.reading.formats.vasp_runs import Convergence, apply_settings
from tripet.files.reading.requirements import Requirement, defer_error

_HEADING = re.compile(
    r"\s*(?:(?P<banner>vasp\.\d)|(?P<potential>POTCAR:)|(?P<iteration>-+ *(?:Iteration|Ionic step))"
    r"|(?P<cell>direct lattice vectors)"
    r"|(?P<learned>ML FORCE on cell|POSITION.*\(ML\))|(?P<computed>FORCE on cell)|(?P<stress>in kB)"
    r"|(?P<table>POSITION\s+TOTAL-FORCE)|(?P<energies>FREE ENERGIE OF THE ION-ELECTRON SYSTEM)"
    r"|(?P<change>total energy-change.*:)|(?P<unconverged>-+ aborting loop EDIFF was not reached)"
    r"|(?P<magmom>number of electron .*magnetization)|magnetization \((?P<moments>[xyz])\))"
)


def read_outcar(name: str) -> Iterator[Record]:
    """Yield the ionic steps that have positions and a DFT energy. The file may hold several runs, joined."""
    head: list[str] = []
    step: dict[str, Any] = {}
    header, cell, is_learned, is_empty = None, None, False, True
    with open_text(name) as file:
        for line in file:
            match = _HEADING.match(line)
            kind = match and match.lastgroup
            if kind == "banner" or (kind == "potential" and header):
                head, step, header, cell = [], {}, None, None
            if not header and kind in (None, "banner", "potential"):
                head.append(line)
            elif kind == "cell":
                cell = list(islice(file, 3))
            elif match:
                header = header or _Header("".join(head), Path(name).parent)
                if kind in ("learned", "computed", "iteration"):
                    is_learned, step[kind] = kind == "learned", line
                elif kind == "table":
                    step |= {"cell": cell, "table": list(islice(file, 1, len(header.atoms) + 1))}
                elif kind == "moments":
                    rows = dropwhile(lambda row: "---" not in row, islice(file, len(header.atoms) + 3))
                    step[match[kind]] = list(rows)[1:]
                elif kind == "energies":
                    # Some runs print the positions of only their first and last steps. A killed one may end here.
                    energies = "".join(islice(file, 4))
                    if "table" in step and re.search(r"sigma->0\) *=\s*(\S+\s|\S+\.\d{8})", energies):
                        is_empty = False
                        yield partial(header.frame, step, energies)
                    step, cell, is_learned = {}, None if header.changes_cell else cell, False
                elif kind == "magmom" or not is_learned:
                    step[str(kind)] = line[match.end() :]
    if is_empty and is_learned:
        raise InputError("all its steps are machine-learned, and so no reference; for the structures, pass the XDATCAR")
    if is_empty:
        raise InputError("it has no finished ionic step with positions and forces; pass the POSCAR or the XDATCAR")


class _Header:
    """The part of an OUTCAR before its first step: the elements and the settings that all steps of a run share."""

    def __init__(self, head: str, folder: Path) -> None:
        # The text above the counts of ions quotes the INCAR and the POTCAR, whose values need not be those of the run.
        settings = head[head.find("ions per type") :]
        counts = _counts(settings, int(extract(r"NIONS *= *(\d+)", head, "0")))
        # The potentials are named as in "PAW_PBE Fe_pv 02Aug2007" or "H 1/r potential", and the list appears twice.
        labels = re.findall(r"(?m)^\s*POTCAR: *(?:(?:PAW|US|NC)\S* +)?([A-Za-z]+)", head)[: len(counts)]
        if len(labels) < len(counts):
            raise InputError(f"it has {len(counts)} types of ion, but its lines 'POTCAR:' name only {len(labels)}")
        self.atoms = Atoms(positions=np.zeros((counts.sum(), 3)), pbc=True)
        set_symbols(self.atoms, np.repeat(symbols_of_labels(labels), counts).tolist())
        _copy_selective_dynamics(self.atoms, folder)
        masses, valences = (re.findall(r"\d+\.\d\d", _listed(key, settings)) for key in ("POMASS", "ZVAL"))
        electrons, unpaired, isif, ibrion, *convergence = (
            float(extract(rf"^\s*{key} *= *([-\d.]+(?:E[-+]\d+)?)", settings, "-1"))
            for key in ("NELECT", "NUPDOWN", "ISIF", "IBRION", "NELM", "EDIFF", "ICHARG")
        )
        self._convergence = Convergence(*convergence)
        apply_settings(self.atoms, counts, masses, valences, electrons, unpaired)
        self.changes_cell = isif >= 3 and ibrion >= 0
        # With ISIF = 1, VASP gets only the trace of the stress right.
        self._has_stress = isif != 1

    def frame(self, step: dict[str, Any], energies: str) -> Atoms:
        """Make a structure from the lines collected for one step. A label that overflowed its columns is left out."""
        if not step["cell"]:
            raise InputError("it does not give this step's cell; pass vasprun.xml, or run VASP with NWRITE = 2")
        atoms, rows = self.atoms.copy(), [*map(fixed_point_numbers, step["table"])]
        if min(map(len, rows)) < 3:
            raise InputError(f"its table of positions does not have three numbers for each of {len(atoms)} atoms")
        atoms.cell = [fixed_point_numbers(row)[:3] for row in step["cell"]]
        atoms.positions = [row[:3] for row in rows]
        results: dict[str, Any] = {}
        # Only the first values count. Any further ones on a line are those without the dispersion correction.
        for key, pattern in (("free_energy", "TOTEN"), ("energy", r"sigma->0\)")):
            if energy := fixed_point_numbers(extract(rf"{pattern} *= *(\S+)", energies)):
                results[key] = energy[0]
        if min(map(len, rows)) >= 6:
            results["forces"] = np.array([row[3:6] for row in rows])
        if len(stress := fixed_point_numbers(step.get("stress", ""))) >= 6 and self._has_stress:
            results["stress"] = convert_vasp_outcar_stress(stress[:6])
        if total := fixed_point_numbers(step.get("magmom", "")):
            results["magmom"] = total[0] if len(total) == 1 else np.array(total)
        with suppress(ValueError, IndexError):
            moments = np.array([[fixed_point_numbers(row)[-1] for row in step[axis]] for axis in "xyz" if axis in step])
            if moments.shape[1] == len(atoms):
                results["magmoms"] = moments[0] if len(moments) == 1 else moments.T
        atoms.calc = SinglePointCalculator(atoms, **results)
        iterations = int(extract(r"\( *(\d+)\)", step.get("iteration", ""), "0"))
        changes = [float(word) for word in re.findall(r"\d*\.\d+E[-+]\d+", step.get("change", ""))]
        if "unconverged" in step or self._convergence.is_missed(iterations, changes):
            atoms.info[SCF_CONVERGED] = False
        return atoms


def _listed(key: str, settings: str) -> str:
    """The text of the list after `key =`. A long list continues on the next lines, with or without its key."""
    return "\n".join(re.findall(rf"(?m)^\s*{key} *=([\d. \t\n]+)$", settings))


def _counts(settings: str, total: int) -> np.ndarray:
    listed, dimensions = _listed("ions per type", settings), re.split("SYSTEM|Startparameter", settings)[0]
    # Some releases of VASP list only ten types, and print the other counts as the values of a repeated block.
    if "Dimension of arrays" in dimensions:
        listed = "\n".join(re.findall(r"= *([\d ]+)", dimensions))
    # Each count takes four columns, so that one of 1000 or more touches the one before it.
    counts = np.array(re.findall(r"\d{1,4}?(?=(?:\d{4})*\b)", listed), dtype=int)
    if not len(counts) or total not in (0, counts.sum()):
        raise InputError("its line 'ions per type' is missing, or does not count all ions; pass vasprun.xml")
    return counts


def _copy_selective_dynamics(atoms: Atoms, folder: Path) -> None:
    """An OUTCAR does not state selective dynamics, but the run's CONTCAR or POSCAR does."""
    for path in (folder / "CONTCAR", folder / "POSCAR"):
        if path.is_file() and re.search(r"(?im)^[\d \t]+\n\s*s", read_text(str(path))):
            try:
                (start,) = read_poscar(str(path))
            except (InputError, ValueError, IndexError):
                reason = f"the {path.name} beside it has selective dynamics, but cannot be read; mend or remove that"
                defer_error(atoms, Requirement.MOVING_ATOMS, reason)
                return
            if np.array_equal(start.numbers, atoms.numbers):
                atoms.constraints = start.constraints
                return
