"""A run's dealings with its user: signals, the progress bar and messages."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tripet.runs.ranks import RankGroup

if TYPE_CHECKING:
    from rich.progress import Progress


class Terminal:
    stop_signal = 0

    def __init__(self, command: str, ranks: RankGroup) -> None:
        self.command, self.ranks = command, ranks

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
