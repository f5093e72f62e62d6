"""What a run asks of a property. Worker processes do all of it, so neither this nor a property imports torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ase import Atoms

from tripet.files.reading.requirements import Requirement
from tripet.motion.columns import Columns
from tripet.motion.settings import RelaxSettings


class Starts(NamedTuple):
    """What one item of the input needs from the device next."""

    columns: Columns
    context: Any
    """What the next method gets, with the device's results."""


class Phase(NamedTuple):
    subject: str
    """What the device works on, for messages."""
    settings: RelaxSettings | None
    """Without them, each structure gets one force call."""


class Report(NamedTuple):
    values: dict[str, Any]
    """By the table's columns. A column that is not here stays empty."""
    files: dict[str, str]
    """Their texts, by the ends of their names."""


class Property(Protocol):
    """It takes two phases on the device: the inputs are relaxed, and then structures made from them are computed."""

    settings: Any
    phases: tuple[Phase, Phase]
    required: Requirement
    keeps_atoms: bool
    """Whether what it computes has the input's atoms, and so its charge and spin."""
    chunk_atoms: int
    """How many atoms of the input a worker takes at once."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Its own columns of the table."""

    @property
    def suffixes(self) -> tuple[str, ...]:
        """The ends of the names of an item's files."""

    @property
    def plot(self) -> Callable[[Path], Any] | None:
        """It takes the item's file with the first of the `suffixes`, and gives matplotlib's figure."""

    def begin(self, structures: list[Atoms]) -> Starts:
        """Check an item, which is one structure or a band's two ends, and give what is to be relaxed."""

    def branch(self, context: Any, relaxed: Columns) -> Starts:
        """Give the structures of the second phase."""

    def finish(self, context: Any, results: Columns) -> Any:
        """Give what Python's function returns."""

    def report(self, result: Any) -> Report:
        """Give what the command writes."""
