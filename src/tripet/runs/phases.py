"""Take many items through a property's two phases, for the commands and for Python alike.

The items go in waves: all of a wave is relaxed, and then all that follows from it is computed. So only one pool is on
the device at a time, and it runs short of work only at the end of a wave.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tripet.engine.potential import Potential
from tripet.files.reading.requirements import required_by_model
from tripet.motion.columns import Columns
from tripet.properties.protocol import Property
from tripet.runs.driver import Driver, Newcomers
from tripet.runs.property_tasks import Computed, Item, Result, Work, begin, branch, finish
from tripet.runs.ranks import RankGroup
from tripet.runs.stopwatch import Stopwatch
from tripet.runs.tasks import in_chunks
from tripet.runs.workers import Pending, Workers

_WAVE_BATCHES = 2
"""A wave's inputs fill this many of each rank's force calls. A run that resumes relaxes its last wave again."""
_USED = ("accepted_positions", "accepted_cells", "converged", "relax_steps", "fmax", "energy", "forces", "stress")
_USED_OF_BANDS = ("image_energies", "image_forces")


@dataclass
class Phases:
    """The leading rank iterates over `results`, while the others `serve`."""

    job: Property
    potential: Potential
    workers: Workers
    ranks: RankGroup = field(default_factory=RankGroup)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    stop_signal: Callable[[], int] = int
    on_signal: Callable[[int], object] = bool
    """It is told of each rank's stop signal."""

    def serve(self) -> None:
        while (phase := self.ranks.broadcast(None)) is not None:
            self._driver(phase).serve()

    def results(
        self, items: Iterable[tuple[int, Item]], publisher: Callable[[list[int], bool], Callable]
    ) -> Iterator[dict[int, Result]]:
        """Yield the items in about their order, until a stop signal.

        `publisher` takes a chunk's indices and whether it has any results, and gives `finish` its `publish`.
        """
        job, workers, finishing = self.job, self.workers, deque[Pending]()
        chunks = in_chunks(items, min(job.chunk_atoms, self.potential.batch_atoms))
        while not self.stop_signal() and (wave := self._wave(chunks)):
            begun = workers.map(partial(begin, job, required_by_model(self.potential)), wave)
            relaxed = dict(self._computed(0, begun))
            if self.stop_signal():
                break
            branched = workers.map(partial(branch, job), map(relaxed.pop, range(len(wave))))
            for number, computed in self._computed(1, branched):
                with self.stopwatch.timed("writing"):
                    finishing.append(
                        workers.submit(finish, job, publisher(list(wave[number]), bool(computed.results)), computed)
                    )
                    while finishing and (len(finishing) > 4 * workers.count or finishing[0].is_done()):
                        yield finishing.popleft().result()
        with self.stopwatch.timed("writing"):
            yield from (pending.result() for pending in finishing)

    def _wave(self, chunks: Iterator[dict[int, Item]]) -> list[dict[int, Item]]:
        wave, space = [], _WAVE_BATCHES * self.potential.batch_atoms * self.ranks.size
        with self.stopwatch.timed("reading"):
            while space >= 0 and (chunk := next(chunks, None)):
                wave.append(chunk)
                space -= sum(max(len(item), 1) for item in chunk.values())
        return wave

    def _driver(self, phase: int) -> Driver:
        return Driver(self.potential, self.job.phases[phase].settings, self.ranks, self.stopwatch, self.stop_signal)

    def _computed(self, phase: int, chunks: Iterator[Work]) -> Iterator[tuple[int, Computed]]:
        """Yield each chunk, with its number in the wave, once the device has finished all its structures."""
        under_way, left, numbers, firsts = dict[int, Computed](), dict[int, int](), list[int](), list[int]()

        def newcomers() -> Iterator[Newcomers]:
            for number, (starts, items) in enumerate(chunks):
                under_way[number], left[number] = Computed(items, [], {}), len(starts)
                if starts:
                    numbers.append(number)
                    firsts.append(int(starts["index"][0]))
                    yield Newcomers(starts, {})

        def numbers_of(indices: Iterable[int]) -> np.ndarray:
            return np.array(numbers, dtype=int)[np.searchsorted(firsts, indices, side="right") - 1]  # type: ignore

        for reports, _ in self._driver(self.ranks.broadcast(phase)).rounds(newcomers()):
            for report in reports:
                self.on_signal(report.stop_signal)
                results, problems = report.finished
                calls = _force_calls(results)
                self.stopwatch.calls[phase] += int(calls.sum())
                self.stopwatch.atom_calls += int(calls @ results.sizes)
                results, owners = results.only(_USED + _USED_OF_BANDS), numbers_of(results["index"])
                for number in np.unique(owners).tolist():
                    under_way[number].results.append(own := results.take(np.flatnonzero(owners == number)))
                    left[number] -= len(own)
                for number, (index, problem) in zip(numbers_of(list(problems)), problems.items(), strict=True):
                    under_way[number].problems[index] = problem
                    left[number] -= 1
            for number in [number for number, count in left.items() if not count]:
                del left[number]
                yield number, under_way.pop(number)
        self.ranks.dismiss()


def _force_calls(results: Columns) -> np.ndarray:
    """Each step of L-BFGS is one force call, and the start is one more."""
    own = results.per_structure
    return own.get("force_calls", own.get("relax_steps", 0 * results.sizes) + 1)
