"""What the commands have in common while they run."""

import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

from tripet.engine.potential import Potential
from tripet.files.labels.rule import USUAL_KEYS, LabelKeys
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.requirements import Requirement, required_by_model
from tripet.files.restarts.output import Destination, Output, Stream
from tripet.runs.ranks import RankGroup
from tripet.runs.stopwatch import Stopwatch
from tripet.runs.terminal import Terminal
from tripet.runs.workers import Workers

UNFINISHED = 1
"""The exit code of a relaxation that did not converge, or of dynamics that blew up."""


@dataclass
class Session(Terminal):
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

    def check_uncertainty(self, peak: float, subject: str) -> bool:
        """Whether the largest uncertainty of some atoms' energies is over the threshold. It warns the first time."""
        if (is_over := bool(peak > self.uncertainty_threshold)) and not self._has_warned_of_uncertainty:
            self._has_warned_of_uncertainty = True
            self.warn(
                f"warning: {subject} has an atom with an energy uncertainty of {peak:.3g} eV, above the threshold of "
                f"{self.uncertainty_threshold:g} eV; it may be far from what the model was trained on"
            )
        return is_over
