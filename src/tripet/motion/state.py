"""The container for the state of an optimiser or an integrator: typed groups of tensors at fixed addresses.

A group is a dataclass whose fields are annotated with `per_atom`, `per_structure` or `per_coordinate`. The name in an
annotation is that of the column on the host and in restart files, so a field can be renamed freely.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from functools import partial
from typing import Annotated, NamedTuple, TypeVar

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.errors import InputError
from tripet.motion.algebra import Segments, download
from tripet.motion.columns import NOTHING, Columns
from tripet.structures.packing import pack
from tripet.structures.system import System

T = TypeVar("T")


class Column(NamedTuple):
    rows: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def _declare(rows: str, name: str, *shape: int, dtype: torch.dtype = torch.float64) -> Column:
    return Column(rows, name, shape, dtype)


per_atom, per_structure = partial(_declare, "atom"), partial(_declare, "structure")
per_coordinate = partial(_declare, "coordinate")
"""Rows for all the atoms, then three for each cell. On the host they are two columns, `name` and `name_cell`."""


class Role(Enum):
    CONSTANT = auto()
    """The host must give it, and no step changes it."""
    MOVING = auto()
    """The host must give it. Steps change it, and it is saved."""
    HISTORY = auto()
    """It starts at zero for a new structure. Steps change it, and it is saved."""
    STATUS = auto()
    """Like `HISTORY`, but only the running process needs it, so it is not saved."""


@dataclass
class Geometry:
    positions: Annotated[Tensor, per_atom("positions", 3)]
    cells: Annotated[Tensor, per_structure("cells", 3, 3)]


class DeviceState:
    """It has a fixed capacity. The structures fill its first rows, and a structure's row is called its place."""

    def __init__(self, segments: Segments) -> None:
        self.segments, self.device = segments, segments.owners.device
        self.on_host = NOTHING
        """The structures' other columns, which no step needs."""
        self.changing: dict[str, Tensor] = {}
        self.saved_names: list[str] = []
        self._per_atom: dict[str, Tensor] = {}
        self._per_structure: dict[str, Tensor] = {}
        self._groups: list[tuple[dict[str, Tensor], Role]] = []

    def add(self, group: type[T], role: Role) -> T:
        return group(*self.allocate([field.type.__metadata__[0] for field in fields(group)], role))  # type: ignore

    def allocate(self, columns: Iterable[Column], role: Role) -> list[Tensor]:
        """Add a group that has no dataclass, because its members depend on the potential."""
        atoms, count = self.segments.rows, self.segments.count
        tensors, of_atoms, of_structures = [], {}, {}
        for rows, name, shape, dtype in columns:
            length = {"atom": atoms, "structure": count, "coordinate": atoms + 3 * count}[rows]
            tensors.append(tensor := torch.zeros(length, *shape, dtype=dtype, device=self.device))
            if rows == "coordinate":
                of_atoms[name], of_structures[f"{name}_cell"] = tensor[:atoms], tensor[atoms:].unflatten(0, (count, 3))
            else:
                (of_atoms if rows == "atom" else of_structures)[name] = tensor
        self._per_atom |= of_atoms
        self._per_structure |= of_structures
        self._groups.append((group := of_atoms | of_structures, role))
        self.changing |= {} if role is Role.CONSTANT else group
        self.saved_names += group if role in (Role.MOVING, Role.HISTORY) else ()
        return tensors

    def load(self, newcomers: Iterable[Columns], staying: np.ndarray = NOTHING.sizes) -> None:
        """Move the structures at the places `staying` to the front, and put the newcomers after them."""
        for tensors, rows in ((self._per_atom, self.on_host.rows_of(staying)), (self._per_structure, staying)):
            sources = torch.from_numpy(rows).to(self.device)
            for tensor in tensors.values() if len(rows) else ():
                tensor[: len(rows)] = tensor[sources]
        self.on_host = self.on_host.take(staying)
        for part in Columns.join_alike(newcomers):
            self.write(part, self.on_host.atom_count, len(self.on_host))
            others = part.only(part.names.difference(self._per_atom, self._per_structure))
            self.on_host = Columns.join([self.on_host, others])
        self.segments.cut(self.on_host.sizes)

    def write(self, part: Columns, first_atom: int = 0, first_place: int = 0) -> None:
        """Each group is copied whole. Only one that starts at zero may be absent, and then all of it must be."""
        atoms, places = slice(first_atom, first_atom + part.atom_count), slice(first_place, first_place + len(part))
        given = part.names
        for group, role in self._groups:
            is_new = role in (Role.HISTORY, Role.STATUS) and given.isdisjoint(group)
            for name, tensor in group.items():
                rows = tensor[atoms if name in self._per_atom else places]
                if is_new:
                    rows.zero_()
                elif name in given:
                    rows.copy_(torch.from_numpy(part[name]).to(self.device))
                else:
                    raise InputError(f"the saved state lacks the column {name}; --overwrite starts the run again")

    def read(self, places: np.ndarray, names: Collection[str] | None = None) -> Columns:
        """The named columns, or else all of them, of the structures at these places."""
        if not len(places):
            return NOTHING
        selected: dict[str, Tensor] = {}
        for tensors, rows in ((self._per_atom, self.on_host.rows_of(places)), (self._per_structure, places)):
            sources = torch.from_numpy(rows).to(self.device)
            selected |= {name: tensor[sources] for name, tensor in tensors.items() if names is None or name in names}
        return self.downloaded((self.on_host if names is None else self.on_host.only(())).take(places), selected)

    def downloaded(self, columns: Columns, tensors: dict[str, Tensor]) -> Columns:
        """A copy of `columns` that also has these tensors of the same structures."""
        arrays = download(tensors)
        of_atoms = {name: arrays.pop(name) for name in tensors if name in self._per_atom}
        return columns.updated(Columns(of_atoms, arrays))


def columns_of(structures: Sequence[Atoms]) -> Columns:
    """The columns that `system_of` needs."""
    arrays = {name: tensor.numpy() for name, tensor in pack(structures, torch.device("cpu"))._asdict().items()}
    arrays["sizes"] = np.diff(arrays.pop("starts")).astype(np.int64)
    return Columns({name: arrays.pop(name) for name in ("positions", "numbers")}, arrays)


def system_of(columns: Columns, device: torch.device) -> System:
    starts = np.append(columns.starts, columns.atom_count).astype(np.int32)
    arrays = (starts if name == "starts" else columns[name] for name in System._fields)
    return System(*(torch.tensor(array, device=device) for array in arrays))
