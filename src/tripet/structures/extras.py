"""The results that a potential gives only if it was loaded for them, by their names in a frame."""

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tripet.engine.potential import Potential

UNCERTAINTY, UNCERTAINTIES = "energy_uncertainty", "energy_uncertainties"
PER_STRUCTURE = (UNCERTAINTY, "energy_rot_std")
PER_ATOM = (UNCERTAINTIES, "features", "forces_rot_std")


class Extra(NamedTuple):
    shape: tuple[int, ...]
    """Of one structure's or one atom's."""
    take: Callable[[Any], Any]
    """From the `Outputs` of a step."""


def extras_of(potential: "Potential") -> dict[str, Extra]:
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
