"""The fused step on whatever can run it here: a GPU, or else Triton's interpreter."""

from importlib.util import find_spec

import torch

import tripet
from tripet.engine.options import Options
from tripet.engine.potential import open_checkpoint

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class _FusedPotential(tripet.Potential):
    def _is_fused(self, arithmetic):
        return True


class UncheckedPotential(_FusedPotential):
    def _first_use_check(self):
        return None


def load_fused(model, precision="fp16x3", checked=DEVICE.type == "cuda", folding=None, **options):
    """In the interpreter, the check on first use would take longer than the tests themselves."""
    kind = _FusedPotential if checked else UncheckedPotential
    return kind(open_checkpoint(model), Options(precision=precision, **options), folding)


def patch_once_per_launch():
    """The interpreter patches `tl` again at every call of a device function, which takes half of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def index_by_item():
    """Triton 3.6's interpreter calls `int` on an array of one element, which NumPy refuses from 2.4 on."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_item(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_item


if DEVICE.type == "cpu" and find_spec("triton"):
    patch_once_per_launch()
    index_by_item()
