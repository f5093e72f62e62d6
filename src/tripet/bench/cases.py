"""The benchmark's cases. Time does not depend on training, so models have published shapes and seeded weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111, molecule

from tripet.bench import changing
from tripet.checkpoint.contents import Checkpoint, Hypers
from tripet.checkpoint.hub import locate
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint, with_seeded_llpr
from tripet.errors import InputError
from tripet.files.reading.structures import read_structure


@dataclass(frozen=True)
class Case:
    model: Hypers | str
    """A shape to seed, or anything that `tripet.load` takes."""
    cell: Callable[[], Atoms | list[Atoms]]
    """One structure to move through ASE, or many to pass to `evaluate`."""
    repeat: tuple[int, int, int] = (1, 1, 1)
    breathes: bool = False
    """The cell changes at every call too, as under NPT."""
    memory_budget: float | None = None
    fits_peer: bool = True
    pattern: Callable[[Atoms, Any], changing.Call] | None = None
    """Makes the calls, from the structure and a calculator, if they do more than move its atoms."""
    has_llpr: bool = False
    dispersion: str | None = None

    def load_model(self, version: str | None) -> Checkpoint | Path:
        if not isinstance(self.model, Hypers):
            return locate(self.model, version)
        return with_seeded_llpr(_seeded(self.model)) if self.has_llpr else _seeded(self.model)

    def single_structure(self) -> Atoms:
        if not isinstance(cell := self.cell(), Atoms):
            raise InputError("this benchmark needs a case of one structure")
        return cell.repeat(self.repeat) if max(self.repeat) > 1 else cell


_seeded = lru_cache(maxsize=1)(seeded_checkpoint)


def _rattled(atoms: Atoms) -> Atoms:
    atoms.rattle(0.05, seed=0)
    return atoms


def _twenty_atoms() -> Atoms:
    first, second = molecule("C6H6"), molecule("C2H6")
    second.translate((0.3, 0.2, 3.8))
    return first + second


def mixed_structures(count: int = 2000) -> list[Atoms]:
    """Alloys, and water clusters, of 5 to 100 atoms."""
    random, water, structures = np.random.default_rng(0), _water(), []
    for size in random.integers(5, 101, count):
        if random.random() < 0.5:
            centre = water.positions[random.integers(len(water))]
            atoms = water[np.linalg.norm(water.positions - centre, axis=1).argsort()[:size]]
            atoms.pbc = False
        else:
            side = round(size ** (1 / 3))
            atoms = bulk("Ni").repeat((side, side, -(-size // side**2)))[:size]
            atoms.numbers = random.integers(24, 30, size)
        atoms.rattle(0.05, rng=random)
        structures.append(atoms)
    return structures


_water = partial(read_structure, "water192")
_S = SHAPES["s"]
_FIXED = {"num_neighbors_adaptive": None, "cutoff": 4.5, "cutoff_function": "Cosine", "cutoff_width": 0.2}
_LEGACY = replace(
    _S,
    **_FIXED,  # type: ignore[arg-type]
    d_node=256,
    d_head=128,
    num_gnn_layers=2,
    num_attention_layers=2,
    normalization="LayerNorm",
    activation="SiLU",
    transformer_type="PostLN",
    featurizer_type="residual",
)

_HEADLINE = {
    "S-192": Case(_S, _water),
    "S-17280": Case(_S, _water, (3, 5, 6)),
    "S22-5184": Case(replace(_S, num_neighbors_adaptive=22), _water, (3, 3, 3)),
    "L-192": Case(SHAPES["l"], _water),
}
_WIDE = {
    "XS-5184": Case(SHAPES["xs"], _water, (3, 3, 3)),
    "M-1536": Case(SHAPES["m"], _water, (2, 2, 2)),
    "XL-192": Case(SHAPES["xl"], _water),
    "grid-1536": Case(replace(_S, adaptive_cutoff_method="grid", cutoff_width_adaptive=0.5), _water, (2, 2, 2)),
    "diamond-1000": Case(replace(_S, **_FIXED), lambda: _rattled(bulk("C", cubic=True)), (5, 5, 5)),  # type: ignore[arg-type]
    "legacy-1536": Case(_LEGACY, _water, (2, 2, 2)),
    "slab-1024": Case(_S, lambda: _rattled(fcc111("Pt", (4, 4, 4), vacuum=10)), (4, 4, 1)),
    "molecule-20": Case(_S, _twenty_atoms),
    "npt-2304": Case(_S, _water, (2, 2, 3), breathes=True),
    "mixed-2000": Case(_S, mixed_structures),
}
_LARGE = {
    "S-1536": Case(_S, _water, (2, 2, 2)),
    "S-5184": Case(_S, _water, (3, 3, 3)),
    "S-65856": Case(_S, _water, (7, 7, 7), fits_peer=False),
    "S-17280-4GiB": Case(_S, _water, (3, 5, 6), memory_budget=4, fits_peer=False),
    "S-502656-75GiB": Case(_S, _water, (11, 14, 17), memory_budget=75, fits_peer=False),
}
_CHANGING = {
    "new-crystal": Case(_S, lambda: next(changing.endless_crystals()), pattern=changing.new_crystal),
    "two-systems": Case(_S, _water, pattern=changing.two_systems),
    "open-system": Case(_S, _water, pattern=changing.open_system),
    "uncertainty": Case(_S, _water, pattern=changing.with_uncertainty, has_llpr=True),
    "new-batch": Case(_S, lambda: next(changing.endless_crystals()), pattern=changing.new_batch),
}
_DISPERSION = {f"{name}-d3": replace(_HEADLINE[name], dispersion="r2scan") for name in ("S-192", "S-17280")}
_DEMO = {
    "demo-20": Case("demo", _twenty_atoms),
    "demo-Si8": Case("demo", lambda: _rattled(bulk("Si", cubic=True))),
    "demo-192": Case("demo", _water),
    "demo-539": Case("demo", partial(read_structure, "cantor539")),
}

CASES = _HEADLINE | _WIDE | _LARGE | _CHANGING | _DISPERSION | _DEMO
SUITES = {
    "headline": list(_HEADLINE),
    "wide": list(_WIDE),
    "large": list(_LARGE),
    "changing": list(_CHANGING),
    "cpu": ["demo-20", "demo-Si8", "demo-192", "S-192"],
    "dispersion": list(_DISPERSION),
}
