"""PET interatomic potentials on Tensor Cores, at FP32 accuracy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tripet.engine.potential import Potential, load
    from tripet.engine.results import Result
    from tripet.nn.functional import matmul
    from tripet.properties.hessian import hessian
    from tripet.properties.images import batch_images
    from tripet.runs.api import md, relax
    from tripet.runs.property_api import elastic, neb, phonons
    from tripet.training.api import finetune

__version__ = "0.2.0"
__all__ = [
    "Potential",
    "Result",
    "batch_images",
    "elastic",
    "finetune",
    "hessian",
    "load",
    "matmul",
    "md",
    "neb",
    "phonons",
    "relax",
]

# Imported on first use, so that `tripet --help` does not wait for torch.
_HOMES = {
    "Potential": "engine.potential",
    "load": "engine.potential",
    "Result": "engine.results",
    "matmul": "nn.functional",
    "hessian": "properties.hessian",
    "batch_images": "properties.images",
    "md": "runs.api",
    "relax": "runs.api",
    "elastic": "runs.property_api",
    "phonons": "runs.property_api",
    "neb": "runs.property_api",
    "finetune": "training.api",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"tripet.{_HOMES[name]}"), name)
    if name in ("ase", "nn", "validate"):
        return import_module(f"tripet.{name}")
    raise AttributeError(f"module 'tripet' has no attribute {name!r}")
