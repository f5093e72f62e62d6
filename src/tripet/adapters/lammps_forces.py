"""Give LAMMPS a model's forces, energy and virial at every step, through `fix external`."""

from collections.abc import Callable, Sequence

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers

from tripet.adapters.lammps_guard import RunGuard
from tripet.adapters.lammps_internals import fix_address, per_atom_energy_request
from tripet.adapters.lammps_setup import FIX, ONE_EV, without_suffix
from tripet.adapters.lammps_world import World
from tripet.engine.potential import Potential
from tripet.errors import StructureError

_ENERGY, _FORCE, _VIRIAL, _COLUMNS = 0, slice(1, 4), slice(4, 10), 10
"""Of a row of results, in LAMMPS's units."""

_FROM_VOIGT = [0, 1, 2, 5, 4, 3]
"""LAMMPS's order is xx yy zz xy xz yz."""


class ModelForces:
    """Each rank gathers all atoms, since the engine divides them in its own way. `on_failure` must end the run."""

    def __init__(
        self,
        world: World,
        elements: Sequence[str],
        potential: Potential,
        charge: int,
        spin: int,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._world, self._lmp, self._potential, self._on_failure = world, world.lmp, potential, on_failure
        self._numbers_by_type = np.array([0, *(atomic_numbers[symbol] for symbol in elements)])
        self._info = {"charge": charge, "spin_multiplicity": spin}
        self._one_ev = ONE_EV[self._lmp.extract_global("units")]
        self._has_failed = False

    def add_fix(self) -> None:
        """LAMMPS can call it for as long as the `lammps` object lives."""
        with without_suffix(self._world):
            self._lmp.command(f"fix {FIX} all external pf/callback 1 1")
        self._lmp.command(f"fix_modify {FIX} energy yes virial yes")
        self._lmp.set_fix_external_callback(FIX, self._on_step)
        fix = fix_address(self._lmp, FIX)
        self._guard, self._request_energies = RunGuard(self._world, fix), per_atom_energy_request(self._lmp, fix)
        self._request_energies()

    def _on_step(
        self, _caller: None, _step: int, count: int, ids: np.ndarray, positions: np.ndarray, forces: np.ndarray
    ) -> None:
        if not self._has_failed:
            try:
                self._guard.check()
                self._request_energies()  # This may be the last step before a minimisation.
                return self._report(*self._compute(count, ids, positions), forces)
            except BaseException as error:  # Ctrl-C too: ctypes would print it and go on with the last forces.
                self._has_failed = True
                self._on_failure(error)
        # `run 0` never reaches a halt, so its results must not look valid.
        self._report(np.full(_COLUMNS, np.nan), np.full((count, _COLUMNS), np.nan), forces)

    def _compute(self, count: int, ids: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The whole system's row, and those of this rank's atoms."""
        lmp = self._lmp
        local = np.empty((count, 5))
        if count:  # Otherwise LAMMPS may have no arrays.
            types, masks = (lmp.numpy.extract_atom(name)[:count] for name in ("type", "mask"))
            # To try an atom's removal, `fix gcmc` takes it out of the group `all`, which is the mask's first bit.
            local[:, 0], local[:, 1], local[:, 2:] = ids, types * (masks & 1), positions
        gathered, own = self._world.gather(local)
        # LAMMPS re-sorts its atoms now and then. A fixed order keeps the engine's neighbour list valid.
        order = np.argsort(gathered[:, 0])
        order = order[gathered[order, 1] > 0]
        atoms = self._atoms_of(gathered.take(order, axis=0))
        (result,) = self._potential.evaluate([atoms])
        if result.stresses is None:
            raise StructureError("the virial is undefined, because the box has no volume")
        virials = -atoms.cell.volume * result.stresses[:, _FROM_VOIGT]
        rows = np.zeros((len(gathered), _COLUMNS))
        rows[order] = np.column_stack([result.energies, result.forces, virials]) * self._one_ev
        return rows.sum(axis=0), rows[own]

    def _atoms_of(self, present: np.ndarray) -> Atoms:
        low, high, xy, yz, xz, periodic, _ = self._lmp.extract_box()
        x, y, z = np.subtract(high, low)
        numbers, cell = self._numbers_by_type[present[:, 1].astype(np.intp)], [[x, 0, 0], [xy, y, 0], [xz, yz, z]]
        return Atoms(numbers=numbers, positions=present[:, 2:], cell=cell, pbc=periodic, info=self._info)

    def _report(self, totals: np.ndarray, rows: np.ndarray, forces: np.ndarray) -> None:
        """Every rank gives the whole system's totals. LAMMPS reads each row of virials through a pointer."""
        self._lmp.fix_external_set_energy_global(FIX, totals[_ENERGY])
        self._lmp.fix_external_set_virial_global(FIX, totals[_VIRIAL])
        if len(rows):
            forces[:] = rows[:, _FORCE]
            self._lmp.numpy.fix_external_set_energy_peratom(FIX, rows[:, _ENERGY])
            self._lmp.numpy.fix_external_set_virial_peratom(FIX, rows[:, _VIRIAL])
