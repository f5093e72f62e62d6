import re
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from fused import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import seeds, structures

from tripet.backends.cpu.backend import CpuBackend
from tripet.checkpoint.seeded import SHAPES
from tripet.errors import StructureError
from tripet.numerics.precisions import PRECISIONS
from tripet.structures.checks import Checker
from tripet.structures.output_buffer import FLAGS, OutputBuffer
from tripet.structures.packing import Structure, pack
from tripet.structures.search import find_candidates, refuse_coincident_atoms
from tripet.structures.system import Flag

HYPERS = replace(SHAPES["xs"], num_neighbors_adaptive=None)
CHECKER = Checker(tuple(range(1, 103)), HYPERS)


class OnHost:
    """Gives the flags, and each pair within reach as (centre, neighbour, vector), from one neighbour list."""

    device = torch.device("cpu")

    def __init__(self, reach, frames):
        self.backend = self.backend_type()(CHECKER, replace(HYPERS, cutoff=reach), PRECISIONS["fp32"], self.device)
        self.neighbors = self.backend.neighbor_list(reach, sum(map(len, frames)), len(frames))

    def backend_type(self):
        return CpuBackend

    def __call__(self, frames):
        system = pack(frames, self.device)
        pairs = self.neighbors.pairs(system)
        while self.neighbors.grow():
            pairs = self.neighbors.pairs(system)
        centres, neighbors, vectors = self.edges(pairs)
        buffer = OutputBuffer.empty(len(frames), len(system.positions), 0, self.device)
        buffer.rows.zero_()
        pairs.finish(buffer, pairs.checked.volumes)
        flags = buffer.per_structure[: len(frames), FLAGS].tolist()
        return flags, torch.column_stack([centres, neighbors, vectors.double()]).numpy(force=True)

    def edges(self, pairs):
        return map(torch.from_numpy, (pairs.near.centres, pairs.near.neighbors, pairs.near.vectors))


class OnDevice(OnHost):
    device = DEVICE

    def backend_type(self):
        from tripet.backends.kernels.backend import FusedBackend

        return FusedBackend

    def edges(self, pairs):
        count = pairs.count_edges()
        arrays = pairs.edges(count)._arrays
        return arrays.centres[:count], arrays.neighbors[:count], arrays.geometry[:count, :3]


class InBins(OnDevice):
    """The interpreter reads these limits at every launch. A GPU has them compiled in, so it gets a large structure."""

    def __call__(self, frames):
        if DEVICE.type == "cuda":
            pytest.skip("test_a_large_structure_is_binned covers a GPU")
        import triton.language as tl

        with patch.multiple(
            "tripet.backends.kernels.geometry.search", FEW_ATOMS=tl.constexpr(0), _FEW_CHECKS=tl.constexpr(0)
        ):
            return super().__call__(frames)


every_search = pytest.mark.parametrize(
    "search", [OnHost, *(pytest.param(search, marks=pytest.mark.kernels) for search in (OnDevice, InBins))]
)


def brute_force(frames, radius):
    pairs, first = [], 0
    for atoms in frames:
        cell = atoms.cell.array * atoms.pbc[:, None]
        duals = np.linalg.pinv(cell)
        spans = (np.ceil(radius * np.linalg.norm(duals, axis=0)).astype(int) + 1) * atoms.pbc
        nearby = np.array(list(product(*(range(-span, span + 1) for span in spans))))
        for i, j in product(range(len(atoms)), repeat=2):
            apart = atoms.positions[j] - atoms.positions[i]
            vectors = apart + (nearby - np.round(apart @ duals)) @ cell
            distances = np.linalg.norm(vectors, axis=1)
            pairs += [(first + i, first + j, *vector) for vector in vectors[(distances > 0) & (distances < radius)]]
        first += len(atoms)
    return np.reshape(pairs, (-1, 5))


def assert_same_pairs(found, expected):
    """The images of one pair may come in another order, if the cell was reduced."""
    np.testing.assert_array_equal(found[:, :2], expected[:, :2])
    ordered = (rows[np.lexsort((rows[:, 2:] @ [1, np.pi, np.e], rows[:, 1], rows[:, 0]))] for rows in (found, expected))
    np.testing.assert_allclose(*ordered, atol=1e-5)


@every_search
@settings(max_examples=8)
@given(st.lists(structures(most_atoms=5, sides=(3.0, 25.0)), min_size=1, max_size=2), st.sampled_from([3.0, 6.5]))
def test_search_finds_every_pair_in_order(search, frames, reach):
    flags, found = search(reach, frames)(frames)
    assert not any(flags)
    assert_same_pairs(found, brute_force(frames, reach))


@pytest.mark.gpu
@pytest.mark.parametrize("pbc", [True, False, (True, False, True)])
def test_a_large_structure_is_binned(pbc):
    random = np.random.default_rng(0)
    cell = np.array([[9, 0, 0], [4, 17, 0], [-20, 9, 400]])
    large = Atoms(np.ones(6000, int), scaled_positions=random.random((6000, 3)) * 1.2, cell=cell, pbc=pbc)
    frames = [bulk("Cu"), large, bulk("Si")]
    assert_same_pairs(OnDevice(5.0, frames)(frames)[1], OnHost(5.0, frames)(frames)[1])


@settings(max_examples=40)
@given(seeds)
def test_long_thin_and_wide_flat_extents(seed):
    """Each axis is open or periodic, and from 3 Å to a millimetre long. Some of these crash or stall vesin."""
    random = np.random.default_rng(seed)
    sides = random.choice([3.0, 20.0, 2e3, 1e5, 1e7], 3) * random.uniform(1, 2, 3)
    cell = (np.eye(3) + np.tril(random.uniform(-0.3, 0.3, (3, 3)), -1)) * sides[:, None]
    clusters = np.vstack([np.zeros(3), random.random((2, 3))]) @ cell
    positions = clusters.repeat(3, axis=0) + random.uniform(-2, 2, (9, 3))
    atoms = Atoms("H9", positions, cell=cell, pbc=random.random(3) < 0.5)
    flags, found = OnHost(4.0, [atoms])([atoms])
    assert flags == [0]
    assert_same_pairs(found, brute_force([atoms], 4.0))
    lattice = cell * atoms.pbc[:, None]
    refuse_coincident_atoms(positions, lattice)
    positions[7] = positions[1] + lattice.sum(axis=0)
    with pytest.raises(StructureError, match="atoms 1 and 7"):
        refuse_coincident_atoms(positions, lattice)


@every_search
def test_a_very_skewed_cell_has_the_same_neighbours(search):
    plain, skewed = bulk("Cu"), bulk("Cu")
    skewed.set_cell(np.array([[1, 0, 0], [700, 1, 0], [-90, 400, 1]]) @ plain.cell)
    assert_same_pairs(search(5.0, [skewed])([skewed])[1], brute_force([plain], 5.0))


@pytest.mark.parametrize("search", [OnHost, pytest.param(OnDevice, marks=pytest.mark.kernels)])
@pytest.mark.parametrize("side", [0.361, 1e-3])
def test_a_cell_in_other_units_is_flagged_and_costs_only_itself(search, side):
    frames = [bulk("Cu", a=side), bulk("Cu")]
    flags, found = search(3.0, frames)(frames)
    assert flags == [Flag.CROWDED, 0] and len(found) == 12
    assert re.search("density.*limit is 8,192", CHECKER.explain(Structure.of(frames[0]), Flag.CROWDED, 3.5))


@pytest.mark.parametrize("search", [OnHost, pytest.param(OnDevice, marks=pytest.mark.kernels)])
def test_each_bad_structure_is_flagged(search):
    changes = [
        {"symbols": "XO"},
        {"symbols": "OOg"},
        {"positions": [[0, 0, 0], [0, np.nan, 1]]},
        {"positions": [[0, 0, 0], [0, 2e8, 1]]},
        {"cell": [5, np.inf, 5]},
        {"pbc": True},
        {"cell": [[4, 0, 0], [8, 0, 0], [0, 0, 4]], "pbc": [1, 1, 0]},
        {"cell": [[4, 0, 0], [0, 0, 0], [0, 0, 4]], "pbc": [1, 0, 1]},
    ]
    frames = [Atoms(**{"symbols": "CO", "positions": [[0, 0, 0], [0, 0, 1.1]]} | change) for change in changes]
    flags, found = search(2.0, frames)(frames)
    assert flags == [Flag.BAD_INPUT] * 7 + [0] and found[:, :2].tolist() == [[14, 15], [15, 14]]


def test_a_large_cluster_in_nanometres_is_refused_before_any_search():
    with pytest.raises(StructureError, match="density"):
        find_candidates(np.random.default_rng(0).random((200_000, 3)) * 12, np.zeros((3, 3)), 8.0)


@pytest.mark.parametrize(("search", "examples"), [(OnHost, 25), pytest.param(OnDevice, 4, marks=pytest.mark.kernels)])
def test_the_skin_never_hides_a_pair(search, examples):
    @settings(max_examples=examples)
    @given(structures(most_atoms=4), structures(most_atoms=4), seeds)
    def check(atoms, other, seed):
        random, frames = np.random.default_rng(seed), [atoms, other]
        neighbors = search(4.0, frames)
        for _ in range(6):
            assert_same_pairs(neighbors(frames)[1], brute_force(frames, 4.0))
            strain = np.eye(3) + random.normal(0, 0.02, (3, 3)) * random.integers(2)
            atoms.cell, atoms.positions = atoms.cell @ strain, atoms.positions @ strain
            atoms.rattle(random.choice([0.02, 0.2]), rng=random)
            frames = frames[:: random.choice([1, 1, 1, -1])]

    check()


@pytest.mark.parametrize("search", [OnHost, pytest.param(OnDevice, marks=pytest.mark.kernels)])
def test_small_moves_and_strains_reuse_the_list(search):
    atoms = bulk("Cu", cubic=True)
    neighbors = search(4.0, [atoms])
    for step in range(4):
        neighbors([atoms])
        atoms.set_cell(atoms.cell * 0.998, scale_atoms=True)
        atoms.rattle(0.01, seed=step)
    assert neighbors.backend.searches == 1
    atoms.pbc[0] = False
    assert_same_pairs(neighbors([atoms])[1], brute_force([atoms], 4.0))
