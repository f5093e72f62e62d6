"""The functionals that the published models were trained on, to warn when D3 does not suit them."""

import re
import warnings

from tripet.ops.dispersion import damping_for

_HOLDS_DISPERSION = re.compile(r"pet-(spice|omol|mols)-")
_FUNCTIONALS = {
    r"pet-mad-[a-z]+-v1\.[0-4]\.|pet-omad-": "pbesol",
    r"pet-mad-[a-z]+-v1\.[56]\.|pet-omatpes-": "r2scan",
    r"pet-(omat|oam)-": "pbe",
}


def warn_of_other_functional(file_name: str, variant: str | None, functional: str) -> None:
    """A published model is known by its file's name. Its variants have other functionals, which are not checked."""
    name = file_name.lower()
    trained_on = next((labels for pattern, labels in _FUNCTIONALS.items() if re.match(pattern, name)), None)
    if _HOLDS_DISPERSION.match(name):
        warnings.warn(f"the labels of {file_name} hold dispersion already, so D3 counts it twice", stacklevel=4)
    elif trained_on and variant is None and damping_for(trained_on) != damping_for(functional):
        warnings.warn(f"the labels of {file_name} are {trained_on}, but D3 is damped for {functional}", stacklevel=4)
