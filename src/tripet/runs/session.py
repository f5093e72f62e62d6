"""What the commands have in common while they run."""

import math
import signal
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from tripet.engine.potential import Potential
from tripet.files.labels.rule import USUAL_KEYS, LabelKeys
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.requirements import Requirement, required_by_model
from tripet.files.restarts.output import Destination, Output, Stream
from tripet.runs.ranks import RankGroup
from tripet.runs.stopwatch import Stopwatch
from tripet.runs.workers import Workers

if TYPE_CHECKING:
    from rich.progress import Progress

UNFINISHED = 1
"""The exit code of a relaxation that did not converge, or of dynamics that blew up."""


@dataclass
class Session:
    command: str
    inputs: Inputs
    destination: Destination
    potential: Potential
    ranks: RankGroup
    workers: Workers
    stopwatch: Stopwatch
    given: Collection[str]
    """The options that the user chose."""
    uncertainty_threshold: float
    label_keys: LabelKeys = USUAL_KEYS
    stop_signal: int = 0
    _has_warned_of_uncertainty: bool = False

    @property
    def required(self) -> Requirement:
        """What every command takes from a structure's file."""
        return Requirement.GEOMETRY | required_by_model(self.potential)

    def open_output(
        self, settings: Any, streams: Mapping[str, Stream], **others: Any
    ) -> AbstractContextManager[Output]:
        """A run that resumes must have the same `others`, and the same fields in the dataclass `settings`."""
        options = self.potential.options
        identity = {
            "command": self.command,
            "input": self.inputs.digest(),
            "model": self.potential.checkpoint.fingerprint,
            "dispersion": self.potential.dispersion,
            "variant": self.potential.variant,
            "precision": self.potential.precision,
            "features": options.features,
            "non_conservative": options.non_conservative,
            "rotational_average": options.rotational_average_order,
            "no_uncertainty": self.uncertainty_threshold == math.inf,
        }
        if settings:
            # These keys change which fields `relax` and `md` drop. In `eval` they change only the summary.
            identity |= {f"{quantity}_key": key for quantity, key in self.label_keys._asdict().items()}
        return self.destination.open(identity | (asdict(settings) if settings else {}) | others, streams, self.given)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM set `stop_signal`, so that the run can save first. A second Ctrl-C does not wait."""

        def note(number: int, _: object) -> None:
            if number == self.stop_signal == signal.SIGINT:
                raise KeyboardInterrupt
            self.stop_signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def agree_to_stop(self) -> bool:
        """Whether any rank has had a signal. All ranks must ask together."""
        if number := self.ranks.largest(self.stop_signal):
            self.stop_signal = number
        return bool(number)

    def stopped(self, where: str) -> int:
        """Say that a signal ended the run, and give the shell's exit code for it."""
        self.warn(f"stopped {where} and saved; continue with --resume")
        return 128 + self.stop_signal

    def check_uncertainty(self, peak: float, subject: str) -> bool:
        """Whether the largest uncertainty of some atoms' energies is over the threshold. It warns the first time."""
        if (is_over := bool(peak > self.uncertainty_threshold)) and not self._has_warned_of_uncertainty:
            self._has_warned_of_uncertainty = True
            self.warn(
                f"warning: {subject} has an atom with an energy uncertainty of {peak:.3g} eV, above the threshold of "
                f"{self.uncertainty_threshold:g} eV; it may be far from what the model was trained on"
            )
        return is_over

    def progress_bar(self) -> "Progress":
        """Its tasks need a `note` field. Importing rich here spares that time to `tripet.md`, which shows no bar."""
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        console = Console(stderr=True)
        return Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=console,
            refresh_per_second=2,
            transient=True,
            disable=not (self.ranks.leads and console.is_terminal),
        )

    def say(self, text: str) -> None:
        if self.ranks.leads:
            print(text)

    def warn(self, text: str) -> None:
        if self.ranks.leads:
            print(f"tripet {self.command}: {' '.join(text.split())}", file=sys.stderr)
