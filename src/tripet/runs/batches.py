"""Take every structure of the inputs through the ranks' pools, and write them in input order."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
from ase.units import GPa

from tripet.constraints.symmetry import space_group
from tripet.errors import BAD_INPUT
from tripet.files.reading.contents import describe, describe_many
from tripet.files.reading.inputs import Origin
from tripet.files.reading.needs import Need
from tripet.files.reading.structures import Entry, read_structure
from tripet.files.restarts.output import Output, Stream
from tripet.files.restarts.restart import OUTPUT
from tripet.files.restarts.unsaved import continues_frames
from tripet.motion.settings import RelaxSettings
from tripet.motion.table import Table
from tripet.runs.digests import Digests, make_digests
from tripet.runs.rounds import Order, Report, Rounds, progress_of, share_out
from tripet.runs.session import UNFINISHED, Session
from tripet.runs.tasks import PARCEL_ATOMS, Outcome, Parcel, failures, finish, in_parcels, prepare
from tripet.runs.workers import Pending


@dataclass
class Tally:
    """Of the structures that have left the run, which are the first `done` of the inputs."""

    done: int = 0
    failed: int = 0
    unconverged: int = 0
    steps: int = 0
    elements: list[int] | None = field(default_factory=list)
    """Of all that have been read. None in a run that began without noting them."""
    has_labels: bool = False
    uncertain: int = 0

    def add(self, outcome: Outcome) -> None:
        self.done += 1
        if outcome.problem:
            self.failed += 1
        else:
            self.unconverged += not outcome.fields.get("converged", True)
            self.steps += outcome.fields.get("relax_steps", 0)


def run_batches(session: Session, settings: RelaxSettings | None, digests: Digests) -> int:
    """Relax each structure or, without settings, compute it. Gives the exit code."""
    team = session.team
    with session.deferring_signals():
        if not team.leads:
            team.serve(Rounds(session, team.broadcast(None)).turn)
            return 0
        with session.open_output(settings, {OUTPUT: Stream(session.destination.path, _is_ours)}) as output:
            settings = team.broadcast(settings and output.settled(settings))
            queue = _Queue(session, settings, output)
            is_complete = queue.run()
        team.dismiss()
    tally = queue.tally
    if not is_complete:
        return session.stopped(f"after {tally.done} structures")
    is_whole = not tally.failed
    if tally.done > tally.failed:
        _summarize(session, settings, tally)
        compares = tally.has_labels or (not settings and any(session.label_keys))
        digests = digests._replace(compares=compares, symprec=(settings or RelaxSettings()).symprec)
        is_whole &= make_digests(session, digests, tally.done)
    return BAD_INPUT if not is_whole else UNFINISHED if tally.unconverged else 0


def _is_ours(state: dict[str, Any] | None, lines: Iterable[bytes]) -> bool:
    return continues_frames(lines, state["tally"]["done"] if state else 0)


def _summarize(session: Session, settings: RelaxSettings | None, tally: Tally) -> None:
    path, written = session.destination.path, tally.done - tally.failed
    only = read_structure(path, Need.NOTHING) if tally.done == 1 else None
    session.say(f"read {describe_many(tally.done, tally.elements or ()) if only is None else describe(only)}")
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
    """The leader's window on the inputs: the structures that are read and not yet written."""

    def __init__(self, session: Session, settings: RelaxSettings | None, output: Output) -> None:
        self._session, self._output, self._rounds = session, output, Rounds(session, settings)
        saved = output.resumed_state or {"tally": {}, "finished": [], "under_way": []}
        self.tally = Tally(**saved["tally"])
        self._finished = {outcome.pop("index"): Outcome(**outcome) for outcome in map(dict, saved["finished"])}
        self._under_way = {table.indices[0]: table for table in (Table(**parts) for parts in saved["under_way"])}
        self._structures: dict[int, bytes] = {}
        self._formatting: deque[Pending] = deque()
        self._origins: dict[int, Origin] = {}
        unread = self._unread(self.tally.done, set(self._finished))
        parcels = in_parcels(unread, min(PARCEL_ATOMS, session.potential.batch_atoms))
        prepared = partial(prepare, settings, session.needs, session.label_keys)
        self._parcels: Iterator[Parcel] | None = session.workers.map(prepared, parcels)

    def run(self) -> bool:
        """Says whether it reached the end."""
        session, timed, loads = self._session, self._session.stopwatch.timed, [0] * self._session.team.size
        with session.progress_bar() as bar:
            total = None if bar.disable else session.inputs.count()
            row = bar.add_task("structures", total=total, completed=self.tally.done, note="")
            while True:
                with timed("reading"):
                    orders = self._orders(loads)
                order = Order(
                    [], stops=bool(session.stop_signal), saves=self._output.save_is_due, shows=not bar.disable
                )
                reports = session.team.map(self._rounds.turn, [order._replace(newcomers=own) for own in orders])
                loads = [report.load for report in reports]
                session.stop_signal = max(report.stop_signal for report in reports)
                is_complete = not (any(loads) or any(orders) or order.stops or self._parcels)
                with timed("writing"):
                    self._take(reports)
                    if is_due := order.saves or order.stops or is_complete:
                        self._write(0)
                        self._save()
                    else:
                        self._write(4 * session.workers.count)
                note = next((report.note for report in reports if report.note), "")
                bar.update(row, completed=self.tally.done + len(self._finished), note=note)
                if is_due and (is_complete or order.stops):
                    return is_complete

    def _unread(self, first: int, skipped: set[int]) -> Iterator[tuple[int, Entry]]:
        for index, (origin, entry) in enumerate(self._session.inputs):
            if index >= first and index not in skipped:
                self._origins[index] = origin
                yield index, entry

    def _origins_of(self, indices: Iterable[int]) -> dict[int, Origin]:
        """Of structures that are leaving."""
        return {index: self._origins.pop(index) for index in indices}

    def _orders(self, loads: list[int]) -> list[list[tuple[Table, list[bytes]]]]:
        """Newcomers for each rank, until none will run short. What is read does not depend on the workers' speed."""
        orders: list[list[tuple[Table, list[bytes]]]] = [[] for _ in loads]
        while self._parcels and min(loads) < self._rounds.appetite and not self._session.stop_signal:
            if (parcel := next(self._parcels, None)) is None:
                self._parcels = None
                break
            starts = self._unpack(parcel)
            for order, places in zip(orders, share_out(starts.sizes, loads), strict=True):
                if len(places):
                    share = starts if len(places) == len(starts.sizes) else starts.take(places)
                    order.append((share, [parcel.structures[index] for index in share.indices]))
            if parcel.problems:
                # So that a long run of bad structures is reported as it goes, and not held.
                self._write(4 * self._session.workers.count)
        return orders

    def _unpack(self, parcel: Parcel) -> Table:
        self._structures |= parcel.structures
        self._finished |= failures(parcel.problems, self._origins_of(parcel.problems))
        self.tally.has_labels |= parcel.has_labels
        if self.tally.elements is not None:
            self.tally.elements = sorted({*self.tally.elements, *parcel.elements})
        if self._under_way.keys().isdisjoint(parcel.structures):
            return parcel.starts
        starts = parcel.starts.split()
        return Table.join([start.updated(self._under_way.get(start.indices[0], start)) for start in starts])

    def _take(self, reports: list[Report]) -> None:
        for report in reports:
            results, problems = report.harvest
            self._under_way |= {table.indices[0]: table for table in report.under_way.split()}
            self._finished |= failures(problems, self._origins_of(problems))
            for index in problems:
                del self._structures[index]
            for index in [*problems, *results.indices] if self._under_way else ():
                self._under_way.pop(index, None)
            groups = np.cumsum(np.maximum(results.sizes, 1)) // PARCEL_ATOMS
            for group in np.unique(groups):
                part = results.take(np.flatnonzero(groups == group))
                structures = [self._structures.pop(index) for index in part.indices]
                origins = self._origins_of(part.indices)
                self._formatting.append(self._session.workers.submit(finish, part, structures, origins))

    def _write(self, backlog: int) -> None:
        """Write what is next in order, after waiting until no more than `backlog` parcels are being formatted."""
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
        elif not fields.get("converged", True):
            session.warn(f"{subject} has not converged: {progress_of(fields)}")
        self.tally.uncertain += session.check_uncertainty(outcome.peak_uncertainty, subject)

    def _save(self) -> None:
        # A run that has computed nothing must leave alone the file that it would overwrite.
        has_frames = self._output.has_written(OUTPUT) or any(outcome.frame for outcome in self._finished.values())
        if has_frames or self._under_way:
            finished = [{"index": index, **outcome._asdict()} for index, outcome in self._finished.items()]
            under_way = [table._asdict() for table in self._under_way.values()]
            self._output.save({"tally": asdict(self.tally), "finished": finished, "under_way": under_way})
