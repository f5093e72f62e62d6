"""LAMMPS, driven from Python, through `fix external`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers

from tripet.adapters.shared import as_potential, virial
from tripet.checkpoint.hub import DEFAULT_MODEL
from tripet.engine.potential import Model, Potential
from tripet.errors import InputError

if TYPE_CHECKING:
    from lammps import lammps

_FIX, _HALT, _FAILED = "tripet", "tripet_halt", "tripet_failed"
_ONE_EV = {"metal": 1.0, "real": units.mol / units.kcal}
"""In each unit style whose lengths are in Å."""
_VIRIAL_ORDER = (0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2)
"""xx yy zz xy xz yz, which is not Voigt's."""


@contextmanager
def pet_forces(
    lmp: "lammps",
    elements: Sequence[str],
    model: Potential | Model = DEFAULT_MODEL,
    *,
    charge: int = 0,
    spin: int = 1,
    **options: Any,
) -> Iterator[None]:
    """Inside the block, the model's forces, energy and virial add to those of `lmp`, whose box must exist.

    `elements` has a symbol for each atom type, in order. `model` is a `Potential`, or with `options` the arguments
    of `tripet.load`. An exception cannot pass through LAMMPS, so one from the model stops the run and is raised
    when the block ends.
    """
    _check_setup(lmp)
    info = {"charge": charge, "spin_multiplicity": spin}
    callback = _Callback(lmp, _numbers_by_type(lmp, elements), as_potential(model, options), info)
    with ExitStack() as cleanup:
        cleanup.callback(callback.raise_failure)
        for command, undo in (
            (f"fix {_FIX} all external pf/callback 1 1", f"unfix {_FIX}"),
            (f"variable {_FAILED} internal 0", f"variable {_FAILED} delete"),
            (f"fix {_HALT} all halt 1 v_{_FAILED} > 0 error hard", f"unfix {_HALT}"),
        ):
            lmp.command(command)
            cleanup.callback(lmp.command, undo)
        lmp.command(f"fix_modify {_FIX} energy yes virial yes")
        lmp.set_fix_external_callback(_FIX, callback)
        yield


def _check_setup(lmp: "lammps") -> None:
    if not lmp.extract_setting("box_exist"):
        raise InputError("LAMMPS has no box yet: call read_data or create_box first")
    if (ranks := lmp.extract_setting("world_size")) != 1:
        raise InputError(f"LAMMPS must run on one MPI rank, not {ranks}: the model needs every atom")
    if (style := lmp.extract_global("units")) not in _ONE_EV:
        raise InputError(f"LAMMPS units must be {' or '.join(_ONE_EV)}, not {style}")
    if lmp.extract_setting("dimension") != 3:
        raise InputError("LAMMPS must run in 3 dimensions")
    if fixes := lmp.available_ids("fix"):
        raise InputError(
            f"define fixes inside the block, not before it ({', '.join(fixes)}): LAMMPS applies them in order, "
            "so an earlier setforce or shake would miss the model's forces"
        )


def _numbers_by_type(lmp: "lammps", elements: Sequence[str]) -> np.ndarray:
    types = lmp.extract_global("ntypes")
    if isinstance(elements, str) or len(elements) != types or not set(elements) <= set(atomic_numbers):
        raise InputError(f"elements must list a chemical symbol for each of the {types} atom types, not {elements!r}")
    return np.array([0, *(atomic_numbers[symbol] for symbol in elements)])


class _Callback:
    def __init__(self, lmp: "lammps", numbers_by_type: np.ndarray, potential: Potential, info: dict[str, int]) -> None:
        self._lmp, self._numbers_by_type, self._potential, self._info = lmp, numbers_by_type, potential, info
        self._one_ev = _ONE_EV[lmp.extract_global("units")]
        self._failure: BaseException | None = None

    def __call__(
        self, _caller: None, _step: int, count: int, ids: np.ndarray, positions: np.ndarray, forces: np.ndarray
    ) -> None:
        if self._failure is None:
            try:
                return self._compute(ids, positions, forces)
            except BaseException as error:  # Ctrl-C too: ctypes would print it and go on with the last forces.
                self._failure = error
        self._lmp.set_internal_variable(_FAILED, 1.0)
        # `run 0` never reaches the halt, so its results must not look valid.
        self._report(np.nan, np.full(count, np.nan), np.full((3, 3), np.nan))
        forces[:] = np.nan

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure from None

    def _compute(self, ids: np.ndarray, positions: np.ndarray, forces: np.ndarray) -> None:
        if self._lmp.extract_global("respa_levels"):
            raise InputError("run_style respa is not supported: it never calls fix external after the first step")
        # LAMMPS re-sorts its atoms now and then. A fixed order keeps the engine's neighbour list valid.
        order = np.argsort(ids, kind="stable")
        low, high, xy, yz, xz, periodic, _ = self._lmp.extract_box()
        x, y, z = np.subtract(high, low)
        atoms = Atoms(
            numbers=self._numbers_by_type[self._lmp.numpy.extract_atom("type")[order]],
            positions=positions[order],
            cell=[[x, 0, 0], [xy, y, 0], [xz, yz, z]],
            pbc=periodic,
            info=self._info,
        )
        (result,) = self._potential.evaluate([atoms])
        energies = np.empty(len(order))
        energies[order], forces[order] = result.energies, result.forces * self._one_ev
        self._report(result.energy, energies, virial(atoms, result))

    def _report(self, energy: float, energies: np.ndarray, total_virial: np.ndarray) -> None:
        self._lmp.fix_external_set_energy_global(_FIX, energy * self._one_ev)
        self._lmp.fix_external_set_virial_global(_FIX, total_virial[_VIRIAL_ORDER] * self._one_ev)
        self._lmp.numpy.fix_external_set_energy_peratom(_FIX, energies * self._one_ev)
        # There are no per-atom virials, and left unset they would pass for zero in `compute stress/atom`.
        self._lmp.numpy.fix_external_set_virial_peratom(_FIX, np.broadcast_to(np.full(6, np.nan), (len(energies), 6)))
