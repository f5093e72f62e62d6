"""Say what was read, so that a user sees at once if it is not what they meant."""

from collections.abc import Iterable

from ase import Atoms
from ase.data import chemical_symbols


def describe(atoms: Atoms) -> str:
    """For example, "Cl4Na4, 8 atoms, periodic along a, b, c"."""
    axes = ", ".join(axis for axis, is_periodic in zip("abc", atoms.pbc, strict=True) if is_periodic)
    periodicity = f"periodic along {axes}" if axes else "not periodic"
    return ", ".join(filter(None, [atoms.get_chemical_formula(), _counted(len(atoms), "atom"), periodicity]))


def describe_many(count: int, numbers: Iterable[int]) -> str:
    """For example, "3 structures of H, C, O". `numbers` are atomic numbers, in any order and with repeats."""
    elements = ", ".join(chemical_symbols[number] for number in sorted(set(numbers)))
    return _counted(count, "structure") + (f" of {elements}" if elements else "")


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
