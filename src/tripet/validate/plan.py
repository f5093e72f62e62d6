"""What is measured: the structures, and the size of each check."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from tripet.errors import InputError
from tripet.files.labels.rule import LabelKeys
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import parse_frame
from tripet.motion.settings import MOST_REPLICAS
from tripet.validate.documents import Data, PathLike, to_json
from tripet.validate.frames import Frame, full_workloads, small_workloads, with_companions


@dataclass(frozen=True)
class Settings:
    """The defaults are the quick preset."""

    gradient_frames: int = 4
    gradient_steps: Sequence[float] = (3e-2, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
    gradient_components: Sequence[str] = ("0x", "1y", "-1z")
    gradient_directions: int = 2
    scan_atoms: Sequence[int] = (-2, -1)
    scan_direction: Sequence[float] = (0.0, 0.0, 1.0)
    scan_range: Sequence[float] = (-0.3, 4.0)
    scan_points: int = 43
    curvature_atoms: int = 12
    nve_ps: float = 0.03
    nve_replicas: int = 1
    nve_sample_steps: int = 1
    timestep_fs: float = 0.5
    temperature_k: float = 300.0
    relax_fmax: float = 1e-3
    relax_max_steps: int = 150
    relax_replicates: int = 2
    warm_up_steps: int = 3
    timed_steps: int = 15
    profiled_steps: int = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int | float) and not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value}")
        if self.nve_replicas > MOST_REPLICAS:
            raise InputError(f"nve_replicas may be {MOST_REPLICAS:,} at most, not {self.nve_replicas:,}")
        if len(set(self.gradient_steps)) < 3 or not all(0 < step < 1 for step in self.gradient_steps):
            raise InputError("gradient_steps must be three or more different numbers between 0 and 1")
        if len(self.scan_direction) != 3 or not 0 < math.hypot(*self.scan_direction) < math.inf:
            raise InputError("scan_direction must be three finite numbers, not all zero")
        if len(self.scan_range) != 2 or not -math.inf < self.scan_range[0] < self.scan_range[1] < math.inf:
            raise InputError("scan_range must be two finite numbers, the smaller first")
        if self.scan_points < 3 or self.scan_points % 2 == 0:
            raise InputError(f"scan_points must be odd and at least 3, not {self.scan_points}")

    @property
    def nve_samples(self) -> int:
        """How often an NVE run's energy is sampled, including at its start."""
        return round(1000 * self.nve_ps / self.timestep_fs / self.nve_sample_steps) + 1


_FULL = Settings(
    gradient_frames=8,
    gradient_steps=(1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4, 1e-5, 1e-6),
    gradient_components=tuple(f"{atom}{axis}" for atom in (0, 1, -1) for axis in "xyz"),
    gradient_directions=4,
    scan_points=87,
    curvature_atoms=192,
    nve_ps=15.0,
    nve_replicas=16,
    nve_sample_steps=10,
    relax_max_steps=1000,
    relax_replicates=3,
    warm_up_steps=20,
    timed_steps=500,
    profiled_steps=30,
)
_PRESETS = {"quick": (small_workloads, Settings()), "full": (full_workloads, _FULL)}


@dataclass(frozen=True)
class Plan:
    """Make one with `make_plan`. `workloads` holds each check's frames."""

    preset: str
    settings: Settings
    workloads: dict[str, list[Frame]]

    def atoms(self, check: str) -> Atoms:
        return self.workloads[check][0].atoms

    def describe(self) -> Data:
        workloads = {check: [frame.describe() for frame in frames] for check, frames in self.workloads.items()}
        return {"preset": self.preset, "settings": asdict(self.settings), "workloads": workloads}

    def digest(self) -> str:
        """A hash of the structures, so that saved progress is never resumed on other ones."""
        digest = hashlib.sha256()
        # Curvature shares the NVE run's structure. It is left out so that progress from before that check resumes.
        for frame in (frame for check, frames in self.workloads.items() if check != "curvature" for frame in frames):
            atoms = frame.atoms
            motion = [atoms.get_masses(), atoms.get_momenta(), repr(atoms.constraints)]
            digest.update(to_json([frame.record(), motion]).encode())
        return digest.hexdigest()


def make_plan(preset: str = "quick", structures: PathLike | Sequence[Atoms] | None = None, **settings: Any) -> Plan:
    """A preset, on its own structures or the user's. `settings` are fields of `Settings`, or such as `energy_key`."""
    keys = LabelKeys(*(settings.pop(f"{quantity}_key", None) for quantity in LabelKeys._fields))
    if preset not in _PRESETS:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(_PRESETS)}")
    built_in, defaults = _PRESETS[preset]
    if unknown := sorted(settings.keys() - vars(defaults).keys()):
        raise InputError(f"unknown setting {unknown[0]!r}; choose from {', '.join(vars(defaults))}")
    if structures is None:
        water, alloy, slab = frames = built_in()
        differenced = [water]
    else:
        frames = _user_frames(structures, keys)
        count = replace(defaults, **settings).gradient_frames
        differenced = [frame.with_forces() for frame in frames[:count]]
        water = slab = frames[0].enlarged()
        alloy = differenced[0]
        if all(frame.is_perfect_crystal for frame in frames):
            frames.append(alloy)
        # Nothing is known of these structures, so stay close to them, and name only atoms that they all have.
        fewest = min(len(frame.atoms) for frame in frames)
        named = [name if int(name[:-1]) < fewest else f"0{name[-1]}" for name in defaults.gradient_components]
        defaults = replace(defaults, scan_atoms=(-1,), scan_range=(-0.3, 0.3), gradient_components=tuple(named))
    for quantity, key in keys._asdict().items():
        if key and all(frame.labels[quantity] is None for frame in frames):
            raise InputError(f"--{quantity}-key {key} gave no label; name a field of the --structure")
    chosen = replace(defaults, **settings)
    _require_atoms([slab], chosen.scan_atoms)
    _require_atoms(differenced, [component(name)[0] for name in chosen.gradient_components])
    workloads = {
        "single-point": with_companions(frames),
        "gradient": differenced,
        "scan": [slab],
        "curvature": [water],
        "nve": [water],
        "relax": [alloy],
        "profile": [water],
        "cost": [water, alloy],
    }
    return Plan(preset, chosen, workloads)


def component(name: str) -> tuple[int, int]:
    """The atom and axis of a name such as "12z"."""
    if not re.fullmatch(r"-?[0-9]+[xyz]", name):
        raise InputError(f"a force component is an atom's index and an axis, such as 12z, not {name!r}")
    return int(name[:-1]), "xyz".index(name[-1])


def _user_frames(source: PathLike | Sequence[Atoms], keys: LabelKeys) -> list[Frame]:
    if isinstance(source, str | os.PathLike):
        entries = Inputs([os.fspath(source)])
        found = [
            (Path(file).name, i, parse_frame(file, i, entry, Requirement.GEOMETRY)) for (file, i), entry in entries
        ]
    else:
        found = [("structure", i, atoms) for i, atoms in enumerate([source] if isinstance(source, Atoms) else source)]
    if not found:
        raise InputError("there are no structures to validate on")
    return [Frame.of(f"{name}[{index}]", atoms, keys) for name, index, atoms in found]


def _require_atoms(frames: Sequence[Frame], indices: Sequence[int]) -> None:
    if not len(indices):
        raise InputError("name at least one atom to move")
    for frame in frames:
        if missing := np.setdiff1d(indices, range(-len(frame.atoms), len(frame.atoms))).tolist():
            raise InputError(f"{frame.name} has {len(frame.atoms)} atoms, so there is no atom {missing[0]}")
