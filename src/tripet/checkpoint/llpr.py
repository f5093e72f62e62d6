"""LLPR's tensors for one target, in the names of wrapper version 4."""

import torch
from torch import Tensor

from tripet.errors import MissingOutputError


def uncertainty_name(target: str) -> str:
    """What follows "covariance_", "cholesky_" and "multiplier_" in the names of a target's tensors."""
    return "energy_uncertainty" if target == "energy" else f"mtt::aux::{target}_uncertainty"


def ensemble_name(target: str) -> str:
    return f"llpr_ensemble_layers.{target}.weight"


def upgraded(tensors: dict[str, Tensor], target: str) -> dict[str, Tensor]:
    """Those of a wrapper's tensors, of any version, that belong to `target`."""
    key = uncertainty_name(target)
    covariance, factor, multiplier = f"covariance_{key}", f"cholesky_{key}", f"multiplier_{key}"
    own = {name: tensors[name] for name in (covariance, factor, multiplier, ensemble_name(target)) if name in tensors}
    if covariance in own and factor not in own:
        own[factor] = cholesky(own[covariance])
    if (transposed := tensors.get(f"{target}_ensemble_weights")) is not None:
        own.setdefault(ensemble_name(target), transposed.T)
    return own


def cholesky(covariance: Tensor) -> Tensor:
    """As metatrain factors it: with the least ridge that works, and rounded to the stored dtype."""
    symmetric = (covariance.double() + covariance.double().T) / 2
    for exponent in range(-20, 17):
        factor, failed = torch.linalg.cholesky_ex(symmetric + 10.0**exponent * torch.eye(len(symmetric)).to(symmetric))
        if not failed:
            return factor.to(covariance.dtype)
    raise MissingOutputError("the LLPR covariance cannot be factored, so there is no uncertainty")
