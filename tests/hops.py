"""The two ends of a small band."""

from ase.build import add_adsorbate, fcc100
from ase.constraints import FixAtoms


def adatom_hop(element, held_layers=1):
    """An adatom moves to the next hollow of Cu(100), across the cell's boundary. The final end is wrapped."""
    initial = fcc100("Cu", (3, 2, 2), vacuum=6)
    add_adsorbate(initial, element, 1.7, "hollow")
    initial.info, initial.constraints = {}, FixAtoms(range(6 * held_layers))
    final = initial.copy()
    final.positions[-1] += initial.cell[0] * 2 / 3
    return initial, final
