"""Find the directions in which a structure really extends, whatever its file says of periodicity."""

from itertools import product

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from ase.geometry import minkowski_reduce, wrap_positions
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_VACUUM = 6.0
"""In Å: the least distance between atoms across a vacuum. Layered and molecular crystals stay well below it."""
_CLEARANCE = 3.0
"""In Å. A vacuum also leaves this much between the largest atoms' covalent spheres, and holds a flat empty layer this
thick. The first keeps caesium from counting as vacuum. The second lets most crystals skip a search."""
_CONTACT = 2 / 3
"""Atoms within this fraction of a vacuum's width count as touching."""
_PLANES = np.array([miller for miller in product((-1, 0, 1), repeat=3) if miller > (0, 0, 0)]).T


def strained_directions(atoms: Atoms, is_compressed: bool) -> np.ndarray:
    """The (3, 3) projector on the directions that are periodic and cross no vacuum. The cell must have a volume.

    Under a piston or a pressure, the space between loose molecules is a gas's volume, and not a vacuum.
    """
    periodic = np.eye(3) if atoms.pbc.all() else _projector(atoms.cell.array[atoms.pbc])
    if not _may_have_vacuum(atoms):
        return periodic
    width = max(_VACUUM, 2 * covalent_radii[atoms.numbers].max() + _CLEARANCE)
    extended = _projector(_repeats(atoms, width))
    rank = round(extended.trace())
    if rank == atoms.pbc.sum():
        return periodic
    is_gas = is_compressed and not 0 < rank == round(_projector(_repeats(atoms, _CONTACT * width)).trace())
    return periodic if is_gas else extended


def _may_have_vacuum(atoms: Atoms) -> bool:
    cell = atoms.cell.array
    lengths = np.sqrt((cell * cell).sum(axis=1))
    if not (lengths[atoms.pbc].max() > _VACUUM and lengths.max() < 1e4 and abs(atoms.positions).max() < 1e4):
        return False
    if abs(np.linalg.det(cell)) < lengths.prod() / 2:
        cell = np.asarray(minkowski_reduce(cell, atoms.pbc)[0])
    normals = np.linalg.inv(cell) @ _PLANES
    heights = np.sort(atoms.positions @ normals % 1, axis=0)
    gaps = np.maximum((heights[1:] - heights[:-1]).max(axis=0, initial=0), heights[0] + 1 - heights[-1])
    if not (gaps**2 > _CLEARANCE**2 * (normals * normals).sum(axis=0)).any():
        return False
    # The engine will refuse a flat cell, or several atoms in each Å³, and they would stall the search.
    occupied = len(np.unique(np.floor(atoms.get_positions(wrap=True)), axis=0))
    return bool(np.linalg.svdvals(cell)[-1] > 0.5 and 2 * occupied >= len(atoms))


def _repeats(atoms: Atoms, reach: float) -> np.ndarray:
    """The lattice vectors by which hops of less than `reach` lead from an atom to an image of itself."""
    cell = np.asarray(minkowski_reduce(atoms.cell, atoms.pbc)[0])
    positions = wrap_positions(atoms.positions, cell, atoms.pbc, eps=0)
    # The engine's search will not do, because vesin imports torch, which worker processes must not.
    tree = KDTree(positions)
    inner = tree.query_pairs(reach, output_type="ndarray").T
    # The atoms that are joined within the cell count as one piece, which leaves few hops to follow.
    count, pieces = connected_components(coo_array((np.ones(inner.shape[1]), inner), (len(atoms),) * 2), directed=False)
    spans = np.ceil(reach * np.linalg.norm(np.linalg.inv(cell), axis=0)).astype(int) * atoms.pbc
    shifts = np.array([shift for shift in product(*(range(-span, span + 1) for span in spans)) if shift > (0, 0, 0)])
    copies = KDTree((positions + (shifts @ cell)[:, None]).reshape(-1, 3))
    near = tree.sparse_distance_matrix(copies, reach, output_type="ndarray")
    copy, second = np.divmod(near["j"], len(atoms))
    codes = np.unique(np.ravel_multi_index((pieces[near["i"]], pieces[second], copy), (count, count, len(shifts))))
    starts, ends, copy = np.unravel_index(codes, (count, count, len(shifts)))
    # Each hop between two clusters moves one of them next to the other. Any other hop closes a loop.
    clusters, images = np.arange(count), np.zeros((count, 3))
    for start, end, shift in zip(starts, ends, shifts[copy], strict=True):
        if clusters[start] != clusters[end]:
            joining = clusters == clusters[end]
            images[joining] += images[start] + shift - images[end]
            clusters[joining] = clusters[start]
    return (images[starts] + shifts[copy] - images[ends]) @ cell


def _projector(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.pinv(vectors, rtol=1e-9) @ vectors
