"""Cutoff functions, and each atom's adaptive radius, in differentiable float64."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tripet.checkpoint.contents import GRID_FIRST_PROBE, GRID_PROBES_PER_WIDTH, Hypers
from tripet.ops.indexing import gather, sum_into

SOLVER_ROUNDS = 10
SOLVER_LEAST_SLOPE = 1e-6
SMALLEST_RADIUS = 1 / 16
"""As a share of the cutoff."""

DEPTH_MARGIN = 1e-9
"""Keeps the cotangent finite at both ends of the transition, where the Bump is already exactly 0 or 1."""


def log_cutoff_weight(depth: Tensor, function: str) -> Tensor:
    """log f, for an edge that lies `depth` cutoff widths inside its radius. The logarithm keeps softmax exact."""
    if function == "Cosine":
        return 2 * torch.sin(math.pi / 2 * depth.clamp(max=1)).log()
    return logsigmoid(_bump_logit(depth))


def atom_radii(centres: Tensor, distances: Tensor, atoms: int, hypers: Hypers) -> Tensor:
    if hypers.num_neighbors_adaptive is None:
        return distances.new_full((atoms,), hypers.cutoff)
    method = _solver_radii if hypers.radius_method == "solver" else _grid_radii
    return method(centres, distances, atoms, hypers, hypers.num_neighbors_adaptive)


def _bump_logit(depth: Tensor) -> Tensor:
    return -2 / torch.tan(math.pi * depth.clamp(DEPTH_MARGIN, 1 - DEPTH_MARGIN))


def _solver_radii(centres: Tensor, distances: Tensor, atoms: int, hypers: Hypers, wanted: float) -> Tensor:
    cutoff, width = hypers.cutoff, hypers.cutoff_width_adaptive

    def excess_and_slope(radii: Tensor) -> tuple[Tensor, Tensor]:
        reaches = gather(radii, centres)
        inside = (distances < reaches).nonzero()[:, 0]
        logits = _bump_logit((reaches[inside] - gather(distances, inside)) / width)
        weights = logits.sigmoid()
        slopes = (weights * (1 - weights) * (2 + logits**2 / 2) * (math.pi / width)).detach()
        excess = sum_into(atoms, centres[inside], weights) + wanted * ((radii / cutoff) ** 3 - 1)
        slope = sum_into(atoms, centres[inside], slopes) + 3 * wanted * radii**2 / cutoff**3
        return excess, slope.clamp(min=SOLVER_LEAST_SLOPE)

    # The model was trained with exactly these steps, converged or not, and a gradient through the last one alone.
    with torch.no_grad():
        low, high = distances.new_zeros(atoms), distances.new_full((atoms,), cutoff)
        radii = high / 2
        for _ in range(SOLVER_ROUNDS):
            excess, slope = excess_and_slope(radii)
            low, high = torch.where(excess <= 0, radii, low), torch.where(excess <= 0, high, radii)
            newton = radii - excess / slope
            radii = torch.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    excess, slope = excess_and_slope(radii)
    return (radii - excess / slope).clamp(SMALLEST_RADIUS * cutoff, cutoff)


def _grid_radii(centres: Tensor, distances: Tensor, atoms: int, hypers: Hypers, wanted: float) -> Tensor:
    count, per_width = hypers.grid_probes, GRID_PROBES_PER_WIDTH
    spacing = hypers.cutoff_width_adaptive / per_width
    # A neighbour counts partly at the first few probes past it, and fully at all later ones.
    place = (distances - GRID_FIRST_PROBE) / spacing
    first = place.detach().floor().long() + 1
    partial = first[:, None] + torch.arange(per_width, device=first.device)
    weights = _bump_logit((partial - place[:, None]) / per_width).sigmoid() * (partial >= 0)

    def tally(owners: Tensor, probes: Tensor, values: Tensor) -> Tensor:
        slots = owners * (count + 1) + probes.clamp(0, count)
        return sum_into(atoms * (count + 1), slots.flatten(), values.flatten()).view(atoms, -1)[:, :count]

    neighbors = tally(centres[:, None], partial, weights)
    neighbors = neighbors + tally(centres, first + per_width, torch.ones_like(distances)).cumsum(1)
    steps = torch.arange(count, dtype=distances.dtype, device=distances.device)
    excess = neighbors + wanted * ((steps / (count - 1)) ** 3 - 1)
    (slope,) = torch.gradient(excess, dim=1)
    return ((-((excess / slope) ** 2) / 2).softmax(1) * (GRID_FIRST_PROBE + spacing * steps)).sum(1)
