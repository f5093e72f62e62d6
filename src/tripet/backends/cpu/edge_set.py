"""One step's edges for FP32 on a CPU: in NumPy, with hand-written gradients. `PlainEdgeSet` is its reference."""

import math

import numpy as np
import torch
from torch import Tensor

from tripet.backends.cpu.ops import CpuOps
from tripet.checkpoint.contents import Hypers
from tripet.ops.domain import Domain
from tripet.ops.edges import edges_of, keys_of
from tripet.ops.indexing import sum_into
from tripet.ops.pair_list import PairList, add_forces_and_virials
from tripet.ops.protocol import Part
from tripet.ops.radii import SMALLEST_RADIUS, atom_radii, bump_logit, bump_logit_slope, solver_rounds
from tripet.structures.output_buffer import ENERGY
from tripet.structures.system import CheckResults


class CpuEdgeSet:
    """See `EdgeSet`."""

    def __init__(
        self, near: PairList[np.ndarray], checked: CheckResults, hypers: Hypers, domain: Domain | None
    ) -> None:
        self._elements, self._conditions = checked.element_rows.numpy(), checked.condition_rows.numpy()
        self._token_width, atoms = hypers.d_pet, len(self._elements)
        self._domain = None if hypers.radius_method == "fixed" else domain
        radii, pulls = _radii_and_pulls(near, atoms, hypers)
        if self._domain:
            self._domain.take_from_owners(torch.from_numpy(radii))
        depths = near.inside_radii(radii) / hypers.cutoff_width
        # Most pairs are not edges and affect no radius, so they have no gradient and are dropped.
        (felt,) = ((depths > 0) | (pulls != 0)).nonzero()
        self._near, self._pulls, depths = near.only(felt), pulls[felt], depths[felt]
        (self._kept,) = (depths > 0).nonzero()
        log_weights, slopes = _log_weights_and_slopes(depths[self._kept], hypers.cutoff_function)
        self._edges = edges_of(self._near.only(self._kept), log_weights, atoms, domain)
        self._slopes = slopes / hypers.cutoff_width
        self._energies, self._gradients = np.zeros(atoms), np.zeros((len(slopes), 5))
        self.reverse = torch.from_numpy(self._edges.reverse)

    @property
    def starts(self) -> Tensor:
        return torch.from_numpy(self._edges.centres.searchsorted(np.arange(len(self._elements) + 1)))

    def ops(self, part: Part | None = None, by_weights: bool = False) -> CpuOps:
        reverse = self._edges.reverse
        if part:
            atoms, rows = part.atoms, np.arange(part.edges.start, part.edges.stop)
        else:
            # With each edge beside its reverse, the exchange between layers moves nothing.
            (first,) = (np.arange(len(reverse)) < reverse).nonzero()
            atoms, rows = slice(0, None), np.array([first, reverse[first]]).ravel("F")
        own = self._edges.of(atoms, rows)
        keys = keys_of(atoms, own, self._elements, self._conditions)
        return CpuOps(own, keys, self._energies[atoms], self._gradients, rows)

    def new_edge_rows(self, count: int) -> Tensor:
        return self.reverse.new_zeros(count, self._token_width, dtype=torch.float32)

    def add_to(self, per_atom: Tensor) -> None:
        near, edges, rows, atoms = self._near, self._edges, per_atom.numpy(), len(self._energies)
        rows[:, ENERGY] += self._energies
        of_geometry, of_log_weights = self._gradients[:, :4], self._gradients[:, 4]
        of_depths = of_log_weights * self._slopes
        of_radii = (sum_into(atoms, edges.centres, of_depths) + sum_into(atoms, edges.neighbors, of_depths)) / 2
        if self._domain:
            self._domain.add_up(torch.from_numpy(of_radii))
        of_distances = of_radii[near.centres] * self._pulls
        of_distances[self._kept] += of_geometry[:, 3] - of_depths
        of_vectors = near.vectors * (of_distances / near.distances)[:, None]
        of_vectors[self._kept] += of_geometry[:, :3]
        add_forces_and_virials(rows, near, of_vectors)


def _radii_and_pulls(near: PairList[np.ndarray], atoms: int, hypers: Hypers) -> tuple[np.ndarray, np.ndarray]:
    """Each atom's radius, and each pair's pull: the derivative of its centre's radius by its distance."""
    pulls, wanted = np.zeros(len(near.distances)), hypers.num_neighbors_adaptive
    if wanted is None:
        return np.full(atoms, float(hypers.cutoff)), pulls
    if hypers.radius_method == "grid":
        distances = torch.from_numpy(near.distances).requires_grad_()
        found = atom_radii(torch.from_numpy(near.centres), distances, atoms, hypers)
        return found.detach().numpy(), torch.autograd.grad(found.sum(), distances)[0].numpy()
    last = solver_rounds(near.centres, near.distances, atoms, hypers, wanted)
    unbounded = last.radii - last.step
    radii = unbounded.clip(SMALLEST_RADIUS * hypers.cutoff, hypers.cutoff)
    pulls[last.inside] = last.slopes * ((radii == unbounded) / last.slope)[near.centres[last.inside]]
    return radii, pulls


def _log_weights_and_slopes(depths: np.ndarray, function: str) -> tuple[np.ndarray, np.ndarray]:
    """`log_cutoff_weight`, and its derivative."""
    if function == "Cosine":
        angles = math.pi / 2 * np.minimum(depths, 1)
        return 2 * np.log(np.sin(angles)), math.pi / np.tan(angles)
    logits = bump_logit(depths)
    log_weights = -np.logaddexp(0, -logits)
    return log_weights, -np.expm1(log_weights) * bump_logit_slope(logits)
