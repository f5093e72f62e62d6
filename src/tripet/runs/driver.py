"""Drive each rank's pool in rounds. Every job that computes or relaxes many structures goes through here."""

import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from ase import Atoms

from tripet.engine.potential import Potential
from tripet.motion.columns import NOTHING, Columns
from tripet.motion.pool import Finished, Pool
from tripet.motion.settings import RelaxSettings
from tripet.runs.ranks import RankGroup
from tripet.runs.stopwatch import Stopwatch


class Newcomers(NamedTuple):
    starts: Columns
    structures: dict[int, Atoms] | dict[int, bytes]
    """By index, and perhaps pickled. It may be empty where `Pool.add` allows that."""


class _Order(NamedTuple):
    newcomers: list[Newcomers]
    stops: bool
    saves: bool
    shows_progress: bool


class Report(NamedTuple):
    """What one rank says after a round."""

    finished: Finished
    under_way: Columns
    """The state of its unfinished structures, if the run is about to save."""
    oldest: dict[str, float]
    """The `fmax` and `relax_steps` of its oldest unfinished structure, if the run shows its progress."""
    load: int
    stop_signal: int


class Driver:
    """The leading rank iterates over `rounds`, while the others `serve`."""

    def __init__(
        self,
        potential: Potential,
        settings: RelaxSettings | None,
        ranks: RankGroup | None = None,
        stopwatch: Stopwatch | None = None,
        stop_signal: Callable[[], int] = int,
    ) -> None:
        self._pool, self._ranks, self._stop_signal = Pool(potential, settings), ranks or RankGroup(), stop_signal
        self._timed = (stopwatch or Stopwatch()).timed
        self.is_complete = False

    def serve(self) -> None:
        self._ranks.serve(self._exchange)

    def rounds(
        self, source: Iterator[Newcomers], save_is_due: Callable[[], bool] = bool, shows_progress: bool = False
    ) -> Iterator[tuple[list[Report], bool]]:
        """Yield each round's reports, and whether to save now. A GPU runs the next round during the caller's turn.

        It ends when all structures have finished, or after a stop signal.
        """
        loads, has_more, stops = [0] * self._ranks.size, True, False
        while not (stops or self.is_complete):
            newcomers: list[list[Newcomers]] = [[] for _ in loads]
            with self._timed("reading"):
                # How much is read depends only on the loads, so the batches do not depend on the workers' speed.
                while has_more and min(loads) < self._pool.wanted_load and not self._stop_signal():
                    if has_more := (more := next(source, None)) is not None:
                        _deal(more, newcomers, loads)
            stops, saves = bool(self._stop_signal()), save_is_due()
            reports = self._ranks.map(self._exchange, [_Order(own, stops, saves, shows_progress) for own in newcomers])
            loads = [report.load for report in reports]
            self.is_complete = not (any(loads) or any(newcomers) or stops or has_more)
            yield reports, saves or stops or self.is_complete

    def _exchange(self, order: _Order) -> Report:
        """End the round that is running on this rank, and start the next."""
        pool = self._pool
        with self._timed("reading"):
            for starts, structures in order.newcomers:
                pool.add(starts, [pickle.loads(s) if isinstance(s, bytes) else s for s in structures.values()])
        with self._timed("waiting"):
            pool.wait()
        with self._timed("exchanging"):
            finished = pool.collect()
            under_way = pool.under_way() if order.saves or order.stops else NOTHING
            progress = pool.under_way("fmax", "relax_steps") if order.shows_progress else NOTHING
            if not order.stops:
                pool.admit()
        if not order.stops:
            with self._timed("launching"):
                pool.start(self._stop_signal)
        oldest = {name: column[0] for name, column in progress.per_structure.items() if progress}
        return Report(finished, under_way, oldest, pool.load, self._stop_signal())


def _deal(more: Newcomers, newcomers: list[list[Newcomers]], loads: list[int]) -> None:
    for own, places in zip(newcomers, assign_ranks(more.starts.sizes, loads), strict=True):
        if len(places):
            starts = more.starts if len(places) == len(more.starts) else more.starts.take(places)
            own.append(Newcomers(starts, {i: more.structures[i] for i in starts.indices} if more.structures else {}))


def assign_ranks(sizes: np.ndarray, loads: list[int]) -> list[np.ndarray]:
    """The places of each rank's structures. The largest goes first, each to the least loaded rank; `loads` grows."""
    weights, ranks = np.maximum(sizes, 1), np.zeros(len(sizes), dtype=int)
    if len(loads) == 1:
        loads[0] += int(weights.sum())
    else:
        for place in np.argsort(-weights, kind="stable"):
            ranks[place] = rank = loads.index(min(loads))
            loads[rank] += int(weights[place])
    return [np.flatnonzero(ranks == rank) for rank in range(len(loads))]
