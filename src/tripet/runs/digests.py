"""What `eval` and `relax` make of their finished output: errors against labels, a table, and exported files.

They are made from the output file, so a resumed run needs no state for them. Workers run this too, without torch.
"""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tripet.atomic import replacing
from tripet.errors import InputError
from tripet.files.labels.parity import Comparison, Parity, compare
from tripet.files.labels.rule import LabelKeys, labels_of
from tripet.files.reading.formats.xyz import FrameText, split_frames
from tripet.files.writing.export import TABLE_COLUMNS, as_csv, export, table_row
from tripet.runs.tasks import PARCEL_ATOMS, in_parcels

if TYPE_CHECKING:
    from tripet.runs.session import Session

_MOST_REMARKS = 20


class Digests(NamedTuple):
    """Which of them to make."""

    table: Path | None = None
    export: Path | None = None
    export_format: str = "cif"
    plot: Path | None = None
    compares: bool = False
    symprec: float = 1e-3


class _Part(NamedTuple):
    rows: str
    comparisons: list[Comparison]
    problems: list[str]
    remarks: list[tuple[str, int]]
    """On the labels, each with its structure's index."""


def make_digests(session: "Session", digests: Digests, count: int) -> bool:
    """`count` is the number of structures in the input. Says whether all that was asked for could be made."""
    parity, is_whole, overwrite = Parity(plots=bool(digests.plot)), True, session.destination.overwrite
    remarks, firsts = Counter[str](), dict[str, int]()
    with ExitStack() as stack:
        if digests.table:
            draft = stack.enter_context(replacing(digests.table, overwrite))
            table = stack.enter_context(draft.open("w", encoding="utf-8"))
            table.write(as_csv([TABLE_COLUMNS]))
        if digests.export:
            digests.export.mkdir(exist_ok=True)
        output = stack.enter_context(session.destination.path.open(encoding="utf-8"))
        frames = split_frames(output) if digests.table or digests.export or digests.compares else iter(())
        parcels = in_parcels(enumerate(frames), PARCEL_ATOMS)
        digest = partial(_digest, digests, session.label_keys, count, overwrite)
        for part in session.workers.map(digest, parcels):
            if digests.table:
                table.write(part.rows)
            parity.add(part.comparisons)
            for problem in part.problems:
                session.warn(f"error: {problem}")
                is_whole = False
            for remark, index in part.remarks:
                remarks[remark] += 1
                firsts.setdefault(remark, index)
    # Sorted, so that the errors come before the notes.
    for remark in sorted(remarks)[:_MOST_REMARKS]:
        others = f" and {remarks[remark] - 1:,} more" * (remarks[remark] > 1)
        session.warn(f"{remark} (structure {firsts[remark]}{others})")
        is_whole &= not remark.startswith("error")
    for quantity, key in session.label_keys._asdict().items():
        if key and digests.compares and quantity not in parity:
            session.warn(f"error: --{quantity}-key {key} gave no label; correct it, and run with --resume")
            is_whole = False
    if parity:
        parity.fit_offsets()
        session.say(parity.table())
    if digests.plot and parity:
        parity.plot(digests.plot)
    elif digests.plot:
        session.warn("error: --plot needs labels, and the input has no energy, forces or stress")
        is_whole = False
    if written := [str(path) for path in (digests.table, digests.export, parity and digests.plot) if path]:
        session.say(f"wrote {', '.join(written)}")
    return is_whole


def _digest(digests: Digests, keys: LabelKeys, count: int, overwrite: bool, frames: dict[int, FrameText]) -> _Part:
    structures, problems = [frame.parse() for frame in frames.values()], []
    if digests.export:
        for atoms in structures:
            try:
                export(atoms, digests.export, digests.export_format, count, overwrite)
            except InputError as error:
                problems.append(f"structure {atoms.info['source_index']} was not exported: {error}")
    rows = as_csv(table_row(atoms, digests.symprec) for atoms in structures) if digests.table else ""
    comparisons, remarks = [], []
    for atoms in structures if digests.compares else ():
        labels = labels_of(atoms, keys, is_output=True)
        comparisons.append(compare(atoms, labels))
        for level, texts in (("error", labels.problems), ("note", labels.notes)):
            remarks += [(f"{level}: {text}", atoms.info["source_index"]) for text in texts]
    return _Part(rows, comparisons, problems, remarks)
