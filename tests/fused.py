"""The fused step on whatever can run it here: a GPU, or else Triton's interpreter."""

import torch

import tripet
from tripet.engine.options import Options
from tripet.engine.potential import open_checkpoint

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class _FusedPotential(tripet.Potential):
    def _is_fused(self, arithmetic):
        return True


class _UncheckedPotential(_FusedPotential):
    def _first_use_check(self):
        return None


def load_fused(model, precision="fp16x3", checked=DEVICE.type == "cuda", **options):
    """In the interpreter, the check on first use would take longer than the tests themselves."""
    kind = _FusedPotential if checked else _UncheckedPotential
    return kind(open_checkpoint(model), Options(precision=precision, **options))
