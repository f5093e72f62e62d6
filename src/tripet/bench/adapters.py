"""What each adapter adds to a force call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from ase import Atoms

from tripet.ase import PETCalculator
from tripet.bench.timing import seconds, time_in_turns
from tripet.engine.potential import Potential

Host = tuple[Callable[[np.ndarray], object], Callable[[], object]]
"""How to move the atoms, which is not timed, and how to ask for forces."""

_JITTER = 0.002
"""In Å: every call has new positions, and none is the unlucky one that searches for neighbours again."""


def measure_adapters(potential: Potential, atoms: Atoms, calls: int) -> dict[str, float]:
    """Mean milliseconds per call: "engine" is the bare `evaluate`, then "ase" and each adapter that is installed."""
    atoms, random = _as_every_host_takes_it(atoms), np.random.default_rng(0)

    def timed(move: Callable[[np.ndarray], object], call: Callable[[], object]) -> float:
        move(atoms.positions + random.uniform(-_JITTER, _JITTER, atoms.positions.shape))
        return seconds(call, potential.device)

    with ExitStack() as stack:
        hosts = {
            name: partial(timed, *stack.enter_context(host(potential, atoms.copy())))
            for name, (package, host) in _HOSTS.items()
            if find_spec(package)
        }
        return {name: times["mean_ms"] for name, times in time_in_turns(hosts, budget=0, least=calls).items()}


def _as_every_host_takes_it(atoms: Atoms) -> Atoms:
    """Inside a right-handed, lower triangular box. Hosts that saw different geometries would cause searches."""
    atoms = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    atoms.center(vacuum=5.0, axis=np.flatnonzero(~atoms.pbc))
    atoms.set_cell(atoms.cell.cellpar(), scale_atoms=True)
    atoms.wrap()
    return atoms


def _mover(positions: torch.Tensor) -> Callable[[np.ndarray], object]:
    return lambda new: positions.copy_(torch.from_numpy(new))


@contextmanager
def _engine(potential: Potential, atoms: Atoms) -> Iterator[Host]:
    yield atoms.set_positions, partial(potential.evaluate, [atoms])


@contextmanager
def _ase(potential: Potential, atoms: Atoms) -> Iterator[Host]:
    atoms.calc = PETCalculator(potential)
    yield atoms.set_positions, atoms.get_forces


@contextmanager
def _alchemi(potential: Potential, atoms: Atoms) -> Iterator[Host]:
    from nvalchemi.data import AtomicData, Batch

    from tripet.adapters.alchemi import PETModel

    batch = Batch.from_data_list([AtomicData.from_atoms(atoms, device=potential.device, dtype=torch.float64)])
    yield _mover(batch.positions), partial(PETModel(potential), batch)


@contextmanager
def _torchsim(potential: Potential, atoms: Atoms) -> Iterator[Host]:
    from torch_sim.io import atoms_to_state

    from tripet.adapters.torchsim import PETModel

    state = atoms_to_state(atoms, potential.device, torch.float64)
    model = PETModel(potential)
    yield _mover(state.positions), lambda: model(state)


@contextmanager
def _ipi(potential: Potential, atoms: Atoms) -> Iterator[Host]:
    from tripet.adapters.i_pi import BOHR, PETDriver

    driver, cell, positions = PETDriver(atoms, potential), atoms.cell.T / BOHR, atoms.positions / BOHR
    yield (lambda new: np.divide(new, BOHR, out=positions)), lambda: driver(cell, positions)


@contextmanager
def _lammps(potential: Potential, atoms: Atoms) -> Iterator[Host]:
    """A whole LAMMPS step with no integrator, as the callback cannot run outside one."""
    from lammps import lammps

    from tripet.adapters.lammps import pet_forces

    elements = sorted(set(atoms.symbols))
    (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell
    with lammps(cmdargs=["-screen", "none", "-log", "none"]) as lmp:
        lmp.commands_string(f"""
            units metal
            boundary {" ".join("p" if periodic else "f" for periodic in atoms.pbc)}
            atom_modify sort 0 0
            region box prism 0 {x} 0 {y} 0 {z} {xy} {xz} {yz}
            create_box {len(elements)} box
            mass * 1.0
            pair_style zero 2.0
            pair_coeff * *
        """)
        types = [elements.index(symbol) + 1 for symbol in atoms.symbols]
        lmp.create_atoms(len(atoms), None, types, atoms.positions.ravel().tolist())
        with pet_forces(lmp, elements, potential):
            lmp.command("run 0 post no")
            positions = lmp.numpy.extract_atom("x")[: len(atoms)]
            yield partial(np.copyto, positions), partial(lmp.command, "run 1 pre no post no")


_HOSTS = {
    "engine": ("tripet", _engine),
    "ase": ("ase", _ase),
    "alchemi": ("nvalchemi", _alchemi),
    "torchsim": ("torch_sim", _torchsim),
    "ipi": ("ipi", _ipi),
    "lammps": ("lammps", _lammps),
}
