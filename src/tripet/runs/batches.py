"""`tripet eval` and `tripet relax`: read the inputs, have the driver compute them, and write them in input order."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.units import GPa

from tripet.constraints.symmetry import space_group
from tripet.errors import BAD_INPUT
from tripet.files.reading.inputs import Origin
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import Entry, read_structure
from tripet.files.reading.summary import describe, describe_many
from tripet.files.restarts.leftovers import continues_frames
from tripet.files.restarts.output import Output, Stream
from tripet.files.restarts.restart import OUTPUT
from tripet.files.restarts.schema import OUTCOME, TALLY
from tripet.motion.columns import Columns
from tripet.motion.settings import RelaxSettings
from tripet.runs.derived import DerivedFiles, make_derived_files
from tripet.runs.driver import Driver, Newcomers, Report
from tripet.runs.session import UNFINISHED, Session
from tripet.runs.tasks import CHUNK_ATOMS, Outcome, failures, finish, in_chunks, prepare
from tripet.runs.workers import Pending


@dataclass
class Tally:
    """Counts over the first `done` structures of the inputs, which have been written or have failed."""

    done: int = 0
    failed: int = 0
    unconverged: int = 0
    steps: int = 0
    elements: list[int] = field(default_factory=list)
    """The atomic numbers in all structures that have been read."""
    has_labels: bool = False
    uncertain: int = 0

    def add(self, outcome: Outcome) -> None:
        self.done += 1
        if outcome.problem:
            self.failed += 1
        else:
            self.unconverged += not outcome.fields.get("converged", True)
            self.steps += outcome.fields.get("relax_steps", 0)


def run_batches(
    session: Session, settings: RelaxSettings | None, derived: DerivedFiles, references: Path | None = None
) -> int:
    """Relax each structure or, without settings, compute it. It returns the exit code."""
    ranks = session.ranks
    with session.deferring_signals():
        if not ranks.leads:
            _driver(session, ranks.broadcast(None)).serve()
            return 0
        with session.open_output(settings, {OUTPUT: Stream(session.destination.path, _is_ours)}) as output:
            settings = ranks.broadcast(settings and output.with_implied(settings))
            if references:
                from tripet.runs.references import reference_energies

                derived = derived._replace(references=reference_energies(session, references, settings))
            queue = _Queue(session, settings, output)
            is_complete = queue.run()
        ranks.dismiss()
    tally = queue.tally
    if not is_complete:
        return session.stopped(f"after {tally.done} structures")
    succeeded = not tally.failed
    if tally.done > tally.failed:
        _summarize(session, settings, tally)
        compares = tally.has_labels or (not settings and any(session.label_keys))
        derived = derived._replace(compares=compares, symprec=(settings or RelaxSettings()).symprec)
        succeeded &= make_derived_files(session, derived, tally.done, queue.failures)
        if derived.references and (lacking := sorted({*tally.elements} - derived.references.keys())):
            symbols = ", ".join(chemical_symbols[number] for number in lacking)
            session.warn(f"warning: {references} lacks {symbols}, so structures with that have no formation energy")
    return BAD_INPUT if not succeeded else UNFINISHED if tally.unconverged else 0


def _driver(session: Session, settings: RelaxSettings | None) -> Driver:
    return Driver(session.potential, settings, session.ranks, session.stopwatch, lambda: session.stop_signal)


def _progress(fields: Mapping[str, Any]) -> str:
    return f"fmax {fields['fmax']:.3g} eV/Å at step {fields['relax_steps']}"


def _is_ours(state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
    return continues_frames(lines, state["tally"]["done"] if state else 0)


def _summarize(session: Session, settings: RelaxSettings | None, tally: Tally) -> None:
    path, written = session.destination.path, tally.done - tally.failed
    only = read_structure(path, Requirement.NOTHING) if tally.done == 1 else None
    session.say(f"read {describe_many(tally.done, tally.elements) if only is None else describe(only)}")
    summary = f"computed {written} of {tally.done}"
    if settings:
        summary = f"converged {written - tally.unconverged} of {tally.done} in {tally.steps} steps"
    if tally.uncertain:
        summary += f"; {tally.uncertain} over the uncertainty threshold"
    session.say(f"{summary}{f'; {tally.failed} failed and left out' * bool(tally.failed)}; wrote {path}")
    if settings and only:
        facts = [f"energy {only.get_potential_energy():.6f} eV"]
        if only.pbc.any() and (stress := only.calc.results.get("stress")) is not None:
            facts += [f"volume {only.get_volume():.4f} Å³", f"pressure {-stress[:3].mean() / GPa:.4f} GPa"]
        if group := space_group(only, settings.symprec):
            facts.append(f"space group {group}")
        session.say(", ".join(facts))


class _Queue:
    """The structures that the leading rank has read and not yet written."""

    def __init__(self, session: Session, settings: RelaxSettings | None, output: Output) -> None:
        self._session, self._settings, self._output = session, settings, output
        saved = output.resumed_state or {"finished": [], "under_way": []}
        self.tally = Tally(*(saved["tally"][key] for key in TALLY)) if "tally" in saved else Tally()
        self.failures: list[list[Any]] = saved.get("failures", [])
        self._finished = {item["index"]: Outcome(*(item[key] for key in OUTCOME)) for item in saved["finished"]}
        self._under_way = {columns.indices[0]: columns for columns in map(Columns.from_saved, saved["under_way"])}
        self._structures: dict[int, bytes] = {}
        self._formatting: deque[Pending] = deque()
        self._origins: dict[int, Origin] = {}

    def run(self) -> bool:
        """It returns whether it reached the end of the inputs, or else was stopped by a signal."""
        session, driver = self._session, _driver(self._session, self._settings)
        newcomers = self._newcomers(self._unread(self.tally.done, set(self._finished)))
        with session.progress_bar() as bar:
            total = None if bar.disable else session.inputs.count()
            row = bar.add_task("structures", total=total, completed=self.tally.done, note="")
            for reports, saves in driver.rounds(newcomers, lambda: self._output.save_is_due, not bar.disable):
                session.stop_signal = max(session.stop_signal, *(report.stop_signal for report in reports))
                with session.stopwatch.timed("writing"):
                    self._take(reports)
                    self._write(0 if saves else 4 * session.workers.count)
                    if saves:
                        self._save()
                note = next((_progress(report.oldest) for report in reports if report.oldest), "")
                bar.update(row, completed=self.tally.done + len(self._finished), note=note)
        return driver.is_complete

    def _unread(self, first: int, skipped: set[int]) -> Iterator[tuple[int, Entry]]:
        for index, (origin, entry) in enumerate(self._session.inputs):
            if index >= first and index not in skipped:
                self._origins[index] = origin
                yield index, entry

    def _pop_origins(self, indices: Iterable[int]) -> dict[int, Origin]:
        return {index: self._origins.pop(index) for index in indices}

    def _newcomers(self, unread: Iterator[tuple[int, Entry]]) -> Iterator[Newcomers]:
        session, required = self._session, self._session.required
        chunks = in_chunks(unread, min(CHUNK_ATOMS, session.potential.batch_atoms))
        for chunk in session.workers.map(partial(prepare, self._settings, required, session.label_keys), chunks):
            self._structures |= chunk.structures
            self._finished |= failures(chunk.problems, self._pop_origins(chunk.problems))
            self.tally.has_labels |= chunk.has_labels
            self.tally.elements = sorted({*self.tally.elements, *chunk.elements})
            if chunk.problems:
                # Writing now reports a long series of bad structures as it goes, and does not hold them.
                self._write(4 * session.workers.count)
            parts = [chunk.starts]
            if not self._under_way.keys().isdisjoint(chunk.structures):
                resumed = (
                    start.updated(self._under_way.get(start.indices[0], start)) for start in chunk.starts.split()
                )
                parts = Columns.join_alike(resumed)
            # Unpickling takes time, so the pool gets whole structures only for their charges or their constraints.
            are_needed = required != Requirement.GEOMETRY or np.any(chunk.starts.per_structure.get("needs_host"))
            yield from (Newcomers(starts, chunk.structures if are_needed else {}) for starts in parts)

    def _take(self, reports: list[Report]) -> None:
        for report in reports:
            results, problems = report.finished
            self._under_way |= {columns.indices[0]: columns for columns in report.under_way.split()}
            self._finished |= failures(problems, self._pop_origins(problems))
            for index in problems:
                del self._structures[index]
            for index in [*problems, *results.indices] if self._under_way else ():
                self._under_way.pop(index, None)
            groups = np.cumsum(np.maximum(results.sizes, 1)) // CHUNK_ATOMS
            for group in np.unique(groups):
                part = results.take(np.flatnonzero(groups == group))
                structures = [self._structures.pop(index) for index in part.indices]
                origins = self._pop_origins(part.indices)
                self._formatting.append(self._session.workers.submit(finish, part, structures, origins))

    def _write(self, backlog: int) -> None:
        """Write what is next in order, after waiting until no more than `backlog` chunks are being formatted."""
        while self._formatting and (len(self._formatting) > backlog or self._formatting[0].is_done()):
            self._finished |= self._formatting.popleft().result()
        frames = []
        while outcome := self._finished.pop(index := self.tally.done, None):
            self._report(index, outcome)
            frames.append(outcome.frame)
            self.tally.add(outcome)
        if text := "".join(frames):
            self._output.append(OUTPUT, text)

    def _report(self, index: int, outcome: Outcome) -> None:
        session, fields, subject = self._session, outcome.fields, f"structure {index}"
        if not session.inputs.is_one_whole_file:
            subject += f" ({fields['source_file']}, frame {fields['source_frame']})"
        if outcome.problem:
            session.warn(f"error: {subject}: {outcome.problem}")
            reason = " ".join(outcome.problem.split())
            self.failures.append([index, fields.get("source_file"), fields.get("source_frame"), reason])
        elif not fields.get("converged", True):
            session.warn(f"{subject} has not converged: {_progress(fields)}")
        self.tally.uncertain += session.check_uncertainty(outcome.peak_uncertainty, subject)

    def _save(self) -> None:
        # A run that has computed nothing must leave alone the file that it would overwrite.
        has_frames = self._output.has_written(OUTPUT) or any(outcome.frame for outcome in self._finished.values())
        if has_frames or self._under_way:
            finished = [dict(zip(OUTCOME, outcome, strict=True), index=i) for i, outcome in self._finished.items()]
            under_way = [columns.saved() for columns in self._under_way.values()]
            tally = dict(zip(TALLY, astuple(self.tally), strict=True))
            self._output.save({"tally": tally, "finished": finished, "under_way": under_way, "failures": self.failures})
