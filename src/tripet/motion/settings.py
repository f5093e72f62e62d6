"""The options of each job, for the commands and for Python alike. Units are eV, Å, fs, K and GPa."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from tripet.errors import InputError


class Rule(NamedTuple):
    """The values that an option takes."""

    kind: type
    wanted: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        family = {float: Real, int: Integral}.get(self.kind, self.kind)
        if not (isinstance(value, family) and self.accepts(value)):
            raise InputError(f"{name} needs {self.wanted}, not {value!r}")


FINITE = Rule(float, "a finite number", math.isfinite)
POSITIVE = Rule(float, "a number above 0", lambda value: 0 < value < math.inf)
BOUND = Rule(float, "a number above 0, or inf", lambda value: value > 0)
NOT_NEGATIVE = Rule(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
COUNT = Rule(int, "a whole number, 0 or more", lambda value: 0 <= value < 2**63)
POSITIVE_COUNT = Rule(int, "a whole number above 0", lambda value: 0 < value < 2**63)

MOST_REPLICAS = 10_000
OPTIMIZERS = ("lbfgs", "fire2")
ENSEMBLES = ("nve", "nvt", "npt")
THERMOSTATS = ("langevin", "csvr")
BAROSTATS = ("iso", "aniso", "full")


def _option(default: Any, rule: Rule | tuple[str, ...]) -> Any:
    if not isinstance(rule, Rule):
        rule = Rule(str, f"one of {', '.join(rule)}", rule.__contains__)
    return field(default=default, metadata={"rule": rule})


def _check_options(settings: Any) -> None:
    for option in fields(settings):
        value = getattr(settings, option.name)
        if "rule" in option.metadata and not (value is None and option.default is None):
            option.metadata["rule"].check(option.name, value)


@dataclass(frozen=True)
class RelaxSettings:
    fmax: float = _option(0.05, POSITIVE)
    steps: int = _option(2000, COUNT)
    optimizer: str = _option("lbfgs", OPTIMIZERS)
    cell: bool = False
    pressure: float = _option(0.0, FINITE)
    smax: float = _option(0.1, BOUND)
    symmetry: bool = True
    symprec: float = _option(1e-3, POSITIVE)
    keep_torque: bool = False

    def __post_init__(self) -> None:
        _check_options(self)
        if self.pressure and not self.cell:
            raise InputError("--pressure needs --cell")


@dataclass(frozen=True)
class BandSettings(RelaxSettings):
    """How a pool relaxes bands, each of which it takes for one structure made of the moving images."""

    moving_images: int = 5
    spring: float = 0.1


@dataclass(frozen=True)
class CrystalSettings:
    """The tight relaxation with which elastic constants and phonons begin."""

    fmax: float = _option(1e-4, POSITIVE)
    steps: int = _option(1000, COUNT)
    symprec: float = _option(1e-3, POSITIVE)

    def __post_init__(self) -> None:
        _check_options(self)


@dataclass(frozen=True)
class ElasticSettings(CrystalSettings):
    strain: float = _option(0.005, Rule(float, "a number above 0, up to 0.05", lambda value: 0 < value <= 0.05))


@dataclass(frozen=True)
class PhononSettings(CrystalSettings):
    supercell_length: float = _option(12.0, POSITIVE)
    displacement: float = _option(0.01, POSITIVE)
    mesh_length: float = _option(50.0, Rule(float, "a number above 0, up to 300", lambda value: 0 < value <= 300))
    temperature: float = _option(300.0, NOT_NEGATIVE)


@dataclass(frozen=True)
class NebSettings:
    images: int = _option(7, Rule(int, "a whole number from 3 to 100", lambda value: 3 <= value <= 100))
    fmax: float = _option(0.01, POSITIVE)
    steps: int = _option(1000, COUNT)
    spring: float = _option(0.1, POSITIVE)
    trust_order: bool = False

    def __post_init__(self) -> None:
        _check_options(self)


@dataclass(frozen=True)
class MDSettings:
    ensemble: str = _option("", ENSEMBLES)
    timestep: float = _option(0.5, POSITIVE)
    interval: int = _option(100, POSITIVE_COUNT)
    replicas: int = _option(1, POSITIVE_COUNT)
    temperature: float | None = _option(None, POSITIVE)
    final_temperature: float | None = _option(None, POSITIVE)
    ramp_steps: int = _option(0, COUNT)
    """The step at which the thermostat reaches `final_temperature`."""
    thermostat: str = _option("langevin", THERMOSTATS)
    thermostat_time: float = _option(100.0, POSITIVE)
    pressure: float = _option(0.0, FINITE)
    barostat: str = _option("iso", BAROSTATS)
    barostat_time: float = _option(1000.0, POSITIVE)
    keep_momenta: bool = False
    free_momentum: bool = False
    seed: int = _option(0, COUNT._replace(accepts=lambda value: value >= 0))

    def __post_init__(self) -> None:
        _check_options(self)
        if self.ensemble != "nve" and self.temperature is None:
            raise InputError(f"{self.ensemble} needs --temperature")
        if self.ensemble != "npt" and (self.pressure or self.barostat != "iso"):
            raise InputError(f"{'--pressure' if self.pressure else '--barostat'} needs --ensemble npt")
        if self.ensemble == "nve" and (self.final_temperature or self.thermostat != "langevin"):
            raise InputError(f"{'a ramp' if self.final_temperature else '--thermostat'} needs --ensemble nvt or npt")

    def replica_count(self, starts: int) -> int:
        if starts * self.replicas > MOST_REPLICAS:
            raise InputError(f"a run may have {MOST_REPLICAS:,} replicas, counting those of all its starts")
        return starts * self.replicas


def ramp_settings(temperature: Any, steps: int) -> dict[str, Any]:
    """The fields of `MDSettings` for one temperature, or for a pair between which a run of `steps` is to ramp."""
    if isinstance(temperature, tuple | list) and len(temperature) == 2:
        return {"temperature": temperature[0], "final_temperature": temperature[1], "ramp_steps": steps}
    return {"temperature": temperature}
