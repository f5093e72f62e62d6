"""Random structures for property tests."""

import numpy as np
from ase import Atoms
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)


@st.composite
def structures(draw, most_atoms=6, sides=(3.0, 14.0)):
    """Any mix of periodic axes, skewed cells of either hand, and atoms outside the cell."""
    random = np.random.default_rng(draw(seeds))
    pbc = np.array(draw(st.tuples(*[st.booleans()] * 3)))
    count = draw(st.integers(1, most_atoms))
    shear = np.eye(3) + np.triu(random.uniform(-0.6, 0.6, (3, 3)), 1)
    cell = np.diag(random.uniform(*sides, 3)) @ shear @ np.linalg.qr(random.normal(size=(3, 3)))[0]
    cell[0] *= random.choice([-1, 1])
    positions = (random.random((count, 3)) + random.integers(-3, 4, (count, 3)) * pbc) @ cell
    if draw(st.booleans()):
        cell *= pbc[:, None]
    return Atoms(random.choice([1, 6, 8, 29], count), positions, cell=cell, pbc=pbc)
