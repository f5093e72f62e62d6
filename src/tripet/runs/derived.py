"""What `eval` and `relax` make of their finished output: errors against labels, a table, and exported files.

They are made from the output file and the reasons for failures, and need no other state.
Workers run this too, without torch.
"""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tripet.atomic import replacing
from tripet.errors import InputError
from tripet.files.labels.parity import Comparison, Parity, compare
from tripet.files.labels.rule import LabelKeys, labels_of
from tripet.files.reading.formats.xyz import FrameText, split_frames
from tripet.files.writing.export import as_csv, export, failure_row, table_columns, table_row
from tripet.runs.tasks import CHUNK_ATOMS, in_chunks

if TYPE_CHECKING:
    from tripet.runs.session import Session

_MOST_REMARKS = 20
_UNRECORDED = [None, None, "it failed before the run was resumed, in a release that kept no reasons"]


class DerivedFiles(NamedTuple):
    """Which of these files to make, and how."""

    table: Path | None = None
    export: Path | None = None
    export_format: str = "cif"
    plot: Path | None = None
    compares: bool = False
    symprec: float = 1e-3
    references: dict[int, float] | None = None
    """Energies per atom by atomic number, for the table's formation energies."""


class _Part(NamedTuple):
    rows: dict[int, str]
    comparisons: list[Comparison]
    problems: list[str]
    remarks: list[tuple[str, int]]
    """Errors and notes about the labels, each with its structure's index."""


def make_derived_files(session: "Session", derived: DerivedFiles, count: int, failures: list[list[Any]]) -> bool:
    """`count` is the number of structures in the input. It returns whether every file could be made.

    Each of the `failures` has a structure's index, its file, its frame, and the reason.
    """

    def failed_rows(end: int) -> str:
        indices = range(written_rows, end)
        return as_csv(failure_row(index, reasons.get(index, _UNRECORDED), derived.references) for index in indices)

    written_rows, reasons = 0, {index: rest for index, *rest in failures}
    parity, succeeded, overwrite = Parity(plots=bool(derived.plot)), True, session.destination.overwrite
    remarks, firsts = Counter[str](), dict[str, int]()
    with ExitStack() as stack:
        if derived.table:
            draft = stack.enter_context(replacing(derived.table, overwrite))
            table = stack.enter_context(draft.open("w", encoding="utf-8"))
            table.write(as_csv([table_columns(derived.references)]))
        if derived.export:
            derived.export.mkdir(exist_ok=True)
        output = stack.enter_context(session.destination.path.open(encoding="utf-8"))
        frames = split_frames(output) if derived.table or derived.export or derived.compares else iter(())
        chunks = in_chunks(enumerate(frames), CHUNK_ATOMS)
        derive = partial(_derive, derived, session.label_keys, count, overwrite)
        for part in session.workers.map(derive, chunks):
            for index, row in part.rows.items():
                table.write(row if index == written_rows else failed_rows(index) + row)
                written_rows = index + 1
            parity.add(part.comparisons)
            for problem in part.problems:
                session.warn(f"error: {problem}")
                succeeded = False
            for remark, index in part.remarks:
                remarks[remark] += 1
                firsts.setdefault(remark, index)
        if derived.table:
            table.write(failed_rows(count))
    # Sorting puts the errors before the notes.
    for remark in sorted(remarks)[:_MOST_REMARKS]:
        others = f" and {remarks[remark] - 1:,} more" * (remarks[remark] > 1)
        session.warn(f"{remark} (structure {firsts[remark]}{others})")
        succeeded &= not remark.startswith("error")
    for quantity, key in session.label_keys._asdict().items():
        if key and derived.compares and quantity not in parity:
            session.warn(f"error: --{quantity}-key {key} gave no label; correct it, and run with --resume")
            succeeded = False
    if parity:
        parity.fit_offsets()
        session.say(parity.table())
    if derived.plot and parity:
        parity.plot(derived.plot)
    elif derived.plot:
        session.warn("error: --plot needs labels, and the input has no energy, forces or stress")
        succeeded = False
    if written := [str(path) for path in (derived.table, derived.export, parity and derived.plot) if path]:
        session.say(f"wrote {', '.join(written)}")
    return succeeded


def _derive(derived: DerivedFiles, keys: LabelKeys, count: int, overwrite: bool, frames: dict[int, FrameText]) -> _Part:
    structures, problems = [frame.parse() for frame in frames.values()], []
    if derived.export:
        for atoms in structures:
            try:
                export(atoms, derived.export, derived.export_format, count, overwrite)
            except InputError as error:
                problems.append(f"structure {atoms.info['source_index']} was not exported: {error}")
    rows = {}
    for atoms in structures if derived.table else ():
        rows[int(atoms.info["source_index"])] = as_csv([table_row(atoms, derived.symprec, derived.references)])
    comparisons, remarks = [], []
    for atoms in structures if derived.compares else ():
        labels = labels_of(atoms, keys, is_output=True)
        comparisons.append(compare(atoms, labels))
        for level, texts in (("error", labels.problems), ("note", labels.notes)):
            remarks += [(f"{level}: {text}", atoms.info["source_index"]) for text in texts]
    return _Part(rows, comparisons, problems, remarks)
