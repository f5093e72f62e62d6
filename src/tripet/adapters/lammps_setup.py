"""What a LAMMPS instance must be like before it takes a model's forces."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from tempfile import NamedTemporaryFile

from ase import units
from ase.data import atomic_numbers

from tripet.adapters.lammps_world import World
from tripet.errors import InputError

FIX = "tripet"
ONE_EV = {"metal": 1.0, "real": units.mol / units.kcal}
"""In each unit style whose lengths are in Å."""

_MAY_COME_FIRST = re.compile(
    r"""[A-Z].*                                                  # LAMMPS's own, for a compute or a package
    | ( (nve|nvt|npt|nph) (/(sphere|asphere|limit|noforce|sllod))? | move | box/relax | deform | balance
      | temp/(berendsen|csld|csvr|rescale) | press/berendsen | heat | ehex | thermal/conductivity | viscosity
      | momentum(/chunk)? | recenter | oneway | wall/reflect | deposit | evaporate | property/atom | halt
      | langevin | viscous | gravity | indent | spring(/self)?   # These add to the forces without reading them.
      | wall/(harmonic|lj93|lj126|lj1043|morse|region)
      )""",
    re.VERBOSE,
)
"""Fixes run in order, also as a run begins. These styles read no force or energy until all fixes have added theirs."""


def check_setup(world: World, elements: Sequence[str]) -> None:
    """All ranks raise, or none."""
    lmp = world.lmp
    if not lmp.extract_setting("box_exist"):
        raise InputError("LAMMPS has no box yet: read_data, read_restart or create_box must come first")
    if (style := lmp.extract_global("units")) not in ONE_EV:
        raise InputError(f"LAMMPS units must be {' or '.join(ONE_EV)}, not {style}")
    if lmp.extract_setting("dimension") != 3:
        raise InputError("LAMMPS must run in 3 dimensions")
    types = lmp.extract_global("ntypes")
    if isinstance(elements, str) or len(elements) != types or not set(elements) <= set(atomic_numbers):
        raise InputError(f"elements must list a chemical symbol for each of the {types} atom types, not {elements!r}")
    fixes = [(name, plain_style(style)) for kind, name, style in _styles(world) if kind == "fix"]
    earlier = takewhile(lambda fix: fix[0] != FIX, fixes)  # A fix that is defined again keeps its place.
    if early := [f"{name} ({style})" for name, style in earlier if not _MAY_COME_FIRST.fullmatch(style)]:
        raise InputError(
            f"define fix {', '.join(early)} after the model: LAMMPS applies fixes in order, "
            "so one that comes earlier would miss the model's forces and energy"
        )


def plain_style(style: str) -> str:
    """Without the suffix of an accelerator package."""
    return re.sub(r"/(gpu|intel|kk(/device|/host)?|omp|opt)$", "", style)


def list_styles(world: World, info: Callable[..., None]) -> list[tuple[str, str, str]]:
    """For each compute and then each fix, in order: which of the two it is, its ID, and its style.

    LAMMPS tells styles only in the `info` command, which its first rank writes. `info` runs that, given its words.
    """
    with NamedTemporaryFile("r") as listing:
        # Overwriting a file makes some file systems wait for the disk.
        info("computes", "fixes", "out", "append", listing.name)
        text = world.from_first(listing.read())
    rows = re.findall(r"^(Compute|Fix)\[.*\]: +(\S+), +style = (\S+),", text, re.MULTILINE)
    return [(kind.lower(), name, style) for kind, name, style in rows]


@contextmanager
def without_suffix(world: World) -> Iterator[None]:
    """Under `-sf kk` a new fix would be KOKKOS's version, which leaves the atoms' types on the GPU."""
    # Every accelerator but `opt`, which has only pair styles, has its own `nve`. So that shows whether a suffix is on.
    lmp = world.lmp
    lmp.command("fix tripet_probe all nve")
    is_on = any(style != "nve" for _, name, style in _styles(world) if name == "tripet_probe")
    lmp.command("unfix tripet_probe")
    if is_on:
        lmp.command("suffix off")
    yield
    if is_on:
        lmp.command("suffix on")


def _styles(world: World) -> list[tuple[str, str, str]]:
    return list_styles(world, lambda *words: world.lmp.command("info " + " ".join(f'"{word}"' for word in words)))
