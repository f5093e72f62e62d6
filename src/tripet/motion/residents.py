"""The structures that are on the device, of which each force call takes the first unfinished ones that fit."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tripet.motion.algebra import Segments, assign, download, fill
from tripet.motion.results import Extra
from tripet.motion.table import NOTHING, Table
from tripet.structures.extras import PER_ATOM
from tripet.structures.system import Outputs, System


class Room(NamedTuple):
    batch_atoms: int
    """In one force call."""
    atoms: int
    structures: int


class Seen(NamedTuple):
    """What a force call gave, in the residents' rows. It is zero for the structures that are not `sound`."""

    active: Tensor
    """Which structures were in the call."""
    sound: Tensor
    """Which of those were not flagged."""
    energy: Tensor
    stress: Tensor
    volumes: Tensor
    energies: Tensor
    forces: Tensor
    extras: dict[str, Tensor]
    """These are not zeroed."""


class Residents:
    """Named columns in tensors of fixed size. A column that a newcomer's table lacks starts at zero.

    `positions` and `cells` are where a structure is to be computed next, and the `kept_` columns are its result.
    """

    def __init__(self, room: Room, device: torch.device, extras: dict[str, Extra]) -> None:
        self.room, self.device, self._extras = room, device, extras
        self.roster = NOTHING
        """The columns that stay on the host."""
        self.changing: dict[str, Tensor] = {}
        """The columns that a step may change."""
        self._per_atom: dict[str, Tensor] = {}
        self._per_structure: dict[str, Tensor] = {}
        self.segments = Segments(room.atoms, room.structures, device)
        self.positions, self.cells = self.per_atom("positions", 3), self.per_structure("cells", 3, 3)
        self.finished = self.per_structure("finished", dtype=torch.bool)
        self.flags = self.per_structure("flags", dtype=torch.int32)
        self.calls = self.per_structure("calls", dtype=torch.int64)
        self.sizes = self.per_structure("sizes", dtype=torch.int64, changes=False)
        self._numbers = self.per_atom("numbers", dtype=torch.int32, changes=False)
        self._periodic = self.per_structure("periodic", 3, dtype=torch.bool, changes=False)
        self._kept = {
            "energies": self.per_atom("kept_energies"),
            "forces": self.per_atom("kept_forces", 3),
            "energy": self.per_structure("kept_energy"),
            "stress": self.per_structure("kept_stress", 6),
            "volumes": self.per_structure("kept_volumes"),
        }
        for name, extra in extras.items():
            self._kept[name] = (self.per_atom if name in PER_ATOM else self.per_structure)(f"kept_{name}", *extra.shape)
        self.results = tuple(f"kept_{name}" for name in self._kept)
        """The columns that `keep` fills."""
        self._starts = self._zeros(room.structures, dtype=torch.int64)
        self._rows = torch.arange(room.atoms, device=device)
        self.system = System(
            positions=self._zeros(room.batch_atoms, 3),
            numbers=self._zeros(room.batch_atoms, dtype=torch.int32),
            cells=self.cells,
            periodic=torch.zeros_like(self._periodic),
            starts=self._zeros(room.structures + 1, dtype=torch.int32),
            charges=self.per_structure("charges", changes=False),
            spins=self.per_structure("spins", changes=False),
        )

    def per_atom(self, name: str, *shape: int, dtype: torch.dtype = torch.float64, changes: bool = True) -> Tensor:
        return self._declare(self._per_atom, name, self._zeros(self.room.atoms, *shape, dtype=dtype), changes)

    def per_structure(self, name: str, *shape: int, dtype: torch.dtype = torch.float64, changes: bool = True) -> Tensor:
        return self._declare(self._per_structure, name, self._zeros(self.room.structures, *shape, dtype=dtype), changes)

    def per_coordinate(self, name: str, *shape: int) -> Tensor:
        """Rows for all the atoms, then three for each cell. In a table they are the columns `name` and `cell_name`."""
        atoms, structures = self.room.atoms, self.room.structures
        rows = self._zeros(atoms + 3 * structures, *shape)
        self._declare(self._per_atom, name, rows[:atoms], True)
        self._declare(self._per_structure, f"cell_{name}", rows[atoms:].unflatten(0, (structures, 3)), True)
        return rows

    def rearrange(self, staying: np.ndarray, newcomers: Table) -> None:
        """Close up the structures that stay, and put the newcomers after them."""
        for tensors, old, new, count in (
            (self._per_atom, self.roster.rows_of(staying), newcomers.per_atom, newcomers.atom_count),
            (self._per_structure, staying, newcomers.per_structure, len(newcomers.sizes)),
        ):
            sources = torch.from_numpy(old).to(self.device)
            for name, tensor in tensors.items():
                if len(old):
                    tensor[: len(old)] = tensor[sources]
                if name in new:
                    tensor[len(old) : len(old) + count] = torch.from_numpy(new[name]).to(self.device)
                else:
                    tensor[len(old) : len(old) + count].zero_()
        on_host = Table(
            {name: column for name, column in newcomers.per_atom.items() if name not in self._per_atom},
            {name: column for name, column in newcomers.per_structure.items() if name not in self._per_structure},
        )
        on_host.per_structure["sizes"] = newcomers.sizes
        self.roster = Table.join([self.roster.take(staying), on_host])
        self.finished[len(self.roster.sizes) :] = True
        self.segments.cut(self.roster.sizes)
        fill(self._starts, self.roster.starts)

    def read(self, structures: np.ndarray, names: Collection[str] | None = None) -> Table:
        """These columns of these structures, with their `index` and `sizes`. By default, all the columns."""
        if not len(structures):
            return NOTHING
        table, rows = self.roster.take(structures), self.roster.rows_of(structures)
        for columns, tensors, at in zip(table, (self._per_atom, self._per_structure), (rows, structures), strict=True):
            for name in [] if names is None else columns.keys() - {"index", "sizes"}:
                del columns[name]
            places = torch.from_numpy(at).to(self.device)
            columns |= download({name: t[places] for name, t in tensors.items() if names is None or name in names})
        return table

    def gather(self) -> tuple[Tensor, Tensor]:
        """Fill `system`. Gives which structures are in it, and how far their own rows lie beyond their rows there."""
        system, batch_atoms = self.system, self.room.batch_atoms
        unfinished = ~self.finished
        active = unfinished & ((self.sizes * unfinished).cumsum(0) <= batch_atoms)
        system.starts[1:] = ends = (self.sizes * active).cumsum(0)
        torch.logical_and(self._periodic, active[:, None], out=system.periodic)
        offsets, batch_rows = self._starts - system.starts[:-1], self._rows[:batch_atoms]
        owners = torch.searchsorted(ends, batch_rows, right=True).clamp_(max=len(ends) - 1)
        sources = (batch_rows + offsets[owners]).clamp_(0, self.room.atoms - 1)
        torch.index_select(self.positions, 0, sources, out=system.positions)
        torch.index_select(self._numbers, 0, sources, out=system.numbers)
        return active, offsets

    def compute(self, compute: Callable[[], Outputs]) -> Seen:
        spread, batch_atoms = self.segments.spread, self.room.batch_atoms
        active, offsets = self.gather()
        outputs = compute()
        assign(self.flags, active, outputs.flags)
        sound = active & (outputs.flags == 0)
        places, sound_rows = (self._rows - spread(offsets)).clamp_(0, batch_atoms - 1), spread(sound)
        extras = {name: extra.take(outputs) for name, extra in self._extras.items()}
        return Seen(
            active,
            sound,
            outputs.energy.where(sound, 0),
            outputs.stress.where(sound[:, None], 0),
            outputs.volumes.where(sound, 0),
            outputs.energies[places].where(sound_rows, 0),
            outputs.forces[places].where(sound_rows[:, None], 0),
            {name: values[places] if name in PER_ATOM else values for name, values in extras.items()},
        )

    def keep(self, seen: Seen, which: Tensor) -> None:
        rows, values = self.segments.spread(which), seen._asdict() | seen.extras
        for name, kept in self._kept.items():
            assign(kept, rows if f"kept_{name}" in self._per_atom else which, values[name])

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _declare(self, home: dict[str, Tensor], name: str, tensor: Tensor, changes: bool) -> Tensor:
        home[name] = tensor
        if changes:
            self.changing[name] = tensor
        return tensor
