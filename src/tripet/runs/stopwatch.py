"""Where a run's wall time goes, for `tripet bench --jobs`."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.per_step: float | None = None
        """The seconds for each step of dynamics, not counting the first, which may compile kernels."""
        self.calls, self.atom_calls = [0, 0], 0
        """For a property: the force calls on single structures or bands in each phase, and the atoms in them all."""

    @contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[activity] += time.perf_counter() - start
