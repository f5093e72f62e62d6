"""`tripet elastic`, `phonons` and `neb`: a row of a table for each item, in input order, and files beside it."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tripet.errors import BAD_INPUT, InputError
from tripet.files.reading.inputs import Inputs, Origin
from tripet.files.restarts.leftovers import folder_beside, item_files, refuse_leftovers
from tripet.files.restarts.output import Output, Stream
from tripet.files.restarts.restart import OUTPUT
from tripet.files.restarts.schema import PROPERTY_TALLY
from tripet.files.writing.export import as_csv, export_stem
from tripet.properties.protocol import Property
from tripet.runs.phases import Phases
from tripet.runs.property_tasks import PLOT_SUFFIX, Item, Result, draw, plot_path, write_files
from tripet.runs.session import UNFINISHED, Session

MOST_PLOTS = 20
"""A larger job is plotted only on request, since a plot takes longer than all else that an item needs."""


@dataclass
class _Tally:
    done: int = 0
    failed: int = 0
    unconverged: int = 0


def run_property(session: Session, job: Property, sources: Sequence[Inputs], plots: bool | None = None) -> int:
    """An item has one structure from each of the `sources`. It returns the exit code."""

    def note(number: int) -> None:
        session.stop_signal = max(session.stop_signal, number)

    ranks = session.ranks
    phases = Phases(
        job, session.potential, session.workers, ranks, session.stopwatch, lambda: session.stop_signal, note
    )
    table = _Table(session, job, sources)
    with session.deferring_signals():
        if not ranks.leads:
            phases.serve()
            return 0
        with session.open_output(job.settings, {OUTPUT: Stream(session.destination.path, table.is_ours)}) as output:
            table.fill(phases, output)
        ranks.dismiss()
    tally = table.tally
    if session.stop_signal and tally.done < table.count:
        return session.stopped(f"after {tally.done} of {table.count}")
    succeeded, good = not tally.failed, tally.done - tally.failed - tally.unconverged
    if good and job.plot and (table.count <= MOST_PLOTS if plots is None else plots):
        missing = [path for path in item_files(table.folder, job.suffixes[:1]) if not plot_path(job, path).exists()]
        for problem in filter(None, session.workers.map(partial(draw, job), missing)):
            session.warn(f"error: {problem}")
            succeeded = False
    summary = [f"computed {good} of {tally.done}"]
    summary += [
        f"{count} {fate}"
        for count, fate in ((tally.unconverged, "did not converge"), (tally.failed, "failed"))
        if count
    ]
    if table.is_begun:
        summary.append(f"wrote {session.destination.path}" + (f" and {table.folder}/" if good else ""))
    session.say("; ".join(summary))
    if table.count == 1 and table.last_values:
        session.say(", ".join(f"{name} {_short(value)}" for name, value in table.last_values.items()))
    return BAD_INPUT if not succeeded else UNFINISHED if tally.unconverged else 0


def _short(value: Any) -> str:
    return f"{round(value, 4) + 0:.5g}" if isinstance(value, float) else str(value)


class _Table:
    def __init__(self, session: Session, job: Property, sources: Sequence[Inputs]) -> None:
        self._session, self._job, self._sources = session, job, sources
        self.count, *others = (source.count() for source in sources)
        if others and others != [self.count]:
            raise InputError(
                f"there are {self.count} initial and {others[0]} final structures, which are paired in order; "
                "FILE@-1 picks a file's last frame"
            )
        self.folder, self.tally, self.is_begun = folder_beside(session.destination.path), _Tally(), False
        self.last_values: dict[str, Any] | None = None
        self._columns = ["source_file", "source_frame", "source_index", *("final_file", "final_frame") * len(others)]
        self._columns += ["formula", "atoms", "converged", "error", *job.columns]
        self._origins: dict[int, list[Origin]] = {}
        self._finished: dict[int, Result] = {}
        self._unwritten: list[list[Any]] = [self._columns]

    def is_ours(self, state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
        """Whether these are the rows that follow the save. The last may be half written."""
        rows = csv.reader(line.decode(errors="replace") for line in lines if line.endswith(b"\n"))
        if state is None:
            return all(row == self._columns for row in rows)
        first = state["tally"]["done"]
        return all(len(row) == len(self._columns) and row[2] == str(n) for n, row in enumerate(rows, first))

    def fill(self, phases: Phases, output: Output) -> None:
        session, self._output = self._session, output
        if saved := output.resumed_state:
            self.tally, self.is_begun, self._unwritten = _Tally(*map(saved["tally"].get, PROPERTY_TALLY)), True, []
        elif not session.destination.overwrite:
            refuse_leftovers(self._old_files(), "output")
        with session.progress_bar() as bar:
            row = bar.add_task("structures", total=self.count, completed=self.tally.done, note="")
            for results in phases.results(self._unread(), self._publisher):
                self._finished |= results
                self._take_next()
                if self.is_begun:
                    self._write(saves=output.save_is_due)
                bar.update(row, completed=self.tally.done + len(self._finished))
        # A run that has computed nothing must leave alone the file that it would overwrite.
        if self.is_begun or not session.destination.path.stat().st_size:
            self._begin()
            self._write(saves=True)

    def _unread(self) -> Iterator[tuple[int, Item]]:
        for index, parts in islice(enumerate(zip(*self._sources, strict=False)), self.tally.done, None):
            self._origins[index] = [origin for origin, _ in parts]
            yield index, Item(entry for _, entry in parts)

    def _publisher(self, indices: list[int], has_results: bool) -> Callable:
        if has_results:
            self._begin()
            self.folder.mkdir(exist_ok=True)
        stems = {i: self.folder / export_stem(i, self.count, self._origins[i][0].source_file) for i in indices}
        return partial(write_files, self._job, stems)

    def _begin(self) -> None:
        """Replace an earlier run. The first save comes before any item's files, so that those are known as ours."""
        if not self.is_begun:
            self._output.append(OUTPUT, as_csv([self._unwritten.pop(0)]))
            for path in self._old_files():
                path.unlink()
            self._output.save({"tally": asdict(_Tally())})
            self.is_begun = True

    def _old_files(self) -> list[Path]:
        return item_files(self.folder, (*self._job.suffixes, PLOT_SUFFIX))

    def _take_next(self) -> None:
        while result := self._finished.pop(index := self.tally.done, None):
            origin, *final = self._origins.pop(index)
            values = origin._asdict() | result.description | (result.value or {})
            values |= zip(("final_file", "final_frame"), final[0] if final else (), strict=False)
            values |= {"source_index": index, "error": " ".join(result.problem.split()) or None}
            values["converged"] = False if result.is_unconverged else None if result.problem else True
            self._unwritten.append([values.get(name) for name in self._columns])
            self.last_values = result.value
            self.tally.done += 1
            if result.problem:
                self.tally.unconverged += result.is_unconverged
                self.tally.failed += not result.is_unconverged
                level = "" if result.is_unconverged else "error: "
                self._session.warn(f"{level}structure {index} ({origin[0]}, frame {origin[1]}): {result.problem}")

    def _write(self, saves: bool) -> None:
        if self._unwritten:
            self._output.append(OUTPUT, as_csv(self._unwritten))
            self._unwritten.clear()
        if saves:
            self._output.save({"tally": asdict(self.tally)})
