"""Statuses, claims and findings, and the evidence from which a check derives them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np

from tripet.validate.documents import Data
from tripet.validate.plan import Plan
from tripet.validate.thresholds import Thresholds


class Status(StrEnum):
    """In order of precedence: several statuses combine into the first that any of them has."""

    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    SLOWER = "slower"
    PASS = "pass"
    BASELINE = "baseline"
    MEASURED = "measured"
    NOT_TESTED = "not tested"


class Claim(StrEnum):
    ENERGIES = "energies"
    FORCES = "forces"
    TASK = "fit for the task"
    SPEED = "speed"


def combined(statuses: Iterable[Status]) -> Status:
    return min(statuses, key=list(Status).index, default=Status.NOT_TESTED)


@dataclass(frozen=True)
class Finding:
    """One number, and what it means for a claim."""

    name: str
    value: float | None
    unit: str = ""
    status: Status = Status.MEASURED
    claim: Claim | None = None
    limit: float | None = None
    uncertainty: float | None = None
    note: str = ""
    remedy: Data = field(default_factory=dict)
    """The settings with which a longer run should settle an inconclusive finding."""


def judged(name: str, value: float, unit: str, limit: float, claim: Claim, doubt: str = "") -> Finding:
    """A value over its limit fails, unless `doubt` gives a reason why it may not be the candidate's fault."""
    if value <= limit:
        return Finding(name, value, unit, Status.PASS, claim, limit)
    return Finding(name, value, unit, Status.INCONCLUSIVE if doubt else Status.FAIL, claim, limit, note=doubt)


def noise_doubt(error: float, noise: float, reference: str) -> str:
    return f"within the noise of {reference} itself; a quieter --reference would tell" if error <= 3 * noise else ""


def vacuous(findings: Iterable[Finding], reason: str) -> list[Finding]:
    """Turn passes into inconclusive results where there was nothing to measure, since even zeros would pass."""
    doubt: Data = {"status": Status.INCONCLUSIVE, "note": reason}
    return [replace(finding, **doubt) if finding.status == Status.PASS else finding for finding in findings]


@dataclass(frozen=True)
class Outcome:
    """One check of one candidate. `data` is what its plot shows."""

    findings: list[Finding]
    data: Data = field(default_factory=dict)

    @property
    def status(self) -> Status:
        return combined(finding.status for finding in self.findings)


@dataclass(frozen=True)
class Evidence:
    """Measurements by check: the candidate's `own`, its `baseline`'s, and those of other `references` by name.

    A candidate is never its own baseline or reference. `outcomes` holds its earlier checks.
    """

    plan: Plan
    limits: Thresholds
    own: dict[str, Data]
    baseline: dict[str, Data]
    references: dict[str, dict[str, Data]]
    is_baseline: bool
    emulated: bool
    outcomes: dict[str, Outcome]


def compact(values: Any, most: int | None = None) -> list[float]:
    """Round a curve to six digits for the report, and thin it evenly to `most` points, keeping both ends."""
    values = np.asarray(values)
    if most and len(values) > most:
        values = values[np.linspace(0, len(values) - 1, most).round().astype(int)]
    return [float(f"{value:.6g}") for value in values]
