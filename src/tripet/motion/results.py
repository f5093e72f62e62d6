"""The optional results of a potential: their shapes, and where a force call leaves them."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from tripet.engine.potential import Potential
from tripet.structures.extras import UNCERTAINTIES, UNCERTAINTY


class Extra(NamedTuple):
    shape: tuple[int, ...]
    """Of one structure's or one atom's."""
    take: Callable[[Any], Any]
    """From the `Outputs` of a step."""


def extras_of(potential: Potential) -> dict[str, Extra]:
    options, extras = potential.options, {}
    if options.uncertainty:
        extras[UNCERTAINTY] = Extra((), attrgetter("uncertainty"))
        extras[UNCERTAINTIES] = Extra((), attrgetter("uncertainties"))
    if options.features:
        hypers = potential.checkpoint.hypers
        extras["features"] = Extra((hypers.readouts * hypers.backbone_width,), attrgetter("features"))
    if options.rotational_average_order is not None:
        extras["energy_rot_std"] = Extra((), lambda outputs: outputs.spreads["energy"])
        extras["forces_rot_std"] = Extra((3,), lambda outputs: outputs.spreads["forces"])
    return extras
