"""LAMMPS, run from its own input script: the lines to include, and what they call in its embedded Python."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

_LINES = '''\
# Written by `tripet lammps`. Include it in place of pair_style and pair_coeff.
pair_style hybrid zero 2.0
pair_coeff * * zero
python tripet_attach input 1 SELF format p here """
def tripet_attach(pointer):
    from tripet.adapters.lammps_script import attach
    attach(
        pointer,
{arguments}
    )
"""
python tripet_attach invoke
'''
"""Under a hybrid style, `fix gcmc` and `widom` ask for the whole energy, and a restart file cannot run by itself."""

_attached: dict[str, Any] = {}
"""LAMMPS holds only a bare pointer to the callback, so its owner must stay alive. A loop reuses the potential."""


def input_lines(settings: Mapping[str, Any]) -> str:
    """`settings` are the keyword arguments of `attach`."""
    # Within triple quotes LAMMPS leaves everything as it is, other than triple quotes.
    values = {name: ascii(value).replace('"""', r"\x22" * 3) for name, value in settings.items()}
    return _LINES.format(arguments="\n".join(f"        {name}={value}," for name, value in values.items()))


def attach(pointer: Any, elements: Sequence[str], model: str, charge: int = 0, spin: int = 1, **options: Any) -> None:
    """Add the model's forces to the LAMMPS instance that `pointer` names, for good. Any failure ends every rank."""
    _import_torch()
    from lammps import lammps

    from tripet.adapters.lammps_forces import ModelForces
    from tripet.adapters.lammps_setup import check_setup
    from tripet.adapters.lammps_world import World

    # Python took over Ctrl-C, and would raise it where ctypes drops it and LAMMPS goes on with the last forces.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    world, settings = World(lammps(ptr=pointer)), (model, options)
    try:
        check_setup(world, elements)
        potential = _attached["potential"] if _attached.get("settings") == settings else world.load(*settings)
        ModelForces(world, elements, potential, charge, spin, world.abort).add_fix()
    except Exception as error:
        world.abort(error)
    _attached.update(world=world, settings=settings, potential=potential)


def _import_torch() -> None:
    """pip's torch has a BLAS of its own, and crashes if its symbols bind to the one that `lmp` has loaded."""
    flags = sys.getdlopenflags()
    sys.setdlopenflags(flags | getattr(os, "RTLD_DEEPBIND", 0))
    try:
        import_module("torch")
    finally:
        sys.setdlopenflags(flags)
