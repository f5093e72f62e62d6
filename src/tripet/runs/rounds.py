"""One rank's part in `eval` and `relax`: between two rounds of its pool, it takes newcomers and hands in results."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tripet.files.reading.needs import Need
from tripet.motion.pool import Harvest, Pool
from tripet.motion.settings import RelaxSettings
from tripet.motion.table import NOTHING, Table
from tripet.runs.session import Session


class Order(NamedTuple):
    """From the leader."""

    newcomers: list[tuple[Table, list[bytes]]]
    stops: bool
    saves: bool
    shows: bool
    """Whether there is a progress bar to write a note for."""


class Report(NamedTuple):
    harvest: Harvest
    under_way: Table
    """The state of the unfinished structures, if the order stops or saves."""
    load: int
    note: str
    stop_signal: int


class Rounds:
    def __init__(self, session: Session, settings: RelaxSettings | None) -> None:
        self._session, self._pool = session, Pool(session.potential, settings)
        self._takes_charges = session.needs != Need.GEOMETRY

    @property
    def appetite(self) -> int:
        return self._pool.appetite

    def turn(self, order: Order) -> Report:
        """End the round that is running, and start the next, so that the device works while the leader writes."""
        session, pool, timed = self._session, self._pool, self._session.stopwatch.timed
        with timed("reading"):
            for starts, structures in order.newcomers:
                are_needed = self._takes_charges or np.any(starts.per_structure.get("hosted"))
                pool.add(starts, list(map(pickle.loads, structures)) if are_needed else ())
        with timed("waiting"):
            pool.wait()
        with timed("exchanging"):
            harvest = pool.collect()
            under_way = pool.under_way() if order.saves or order.stops else NOTHING
            oldest = pool.under_way("fmax", "relax_steps") if order.shows else NOTHING
            note = progress_of({name: c[0] for name, c in oldest.per_structure.items()}) if oldest.indices else ""
            if not order.stops:
                pool.admit()
        if not order.stops:
            with timed("launching"):
                pool.start(lambda: session.stop_signal)
        return Report(harvest, under_way, pool.load, note, session.stop_signal)


def share_out(sizes: np.ndarray, loads: list[int]) -> list[np.ndarray]:
    """The places of each rank's structures: largest first, each to the rank with the least load, which it adds to."""
    weights, ranks = np.maximum(sizes, 1), np.zeros(len(sizes), dtype=int)
    if len(loads) == 1:
        loads[0] += int(weights.sum())
    else:
        for place in np.argsort(-weights, kind="stable"):
            ranks[place] = rank = loads.index(min(loads))
            loads[rank] += int(weights[place])
    return [np.flatnonzero(ranks == rank) for rank in range(len(loads))]


def progress_of(fields: Mapping[str, Any]) -> str:
    return f"fmax {fields['fmax']:.3g} eV/Å at step {fields['relax_steps']}"
