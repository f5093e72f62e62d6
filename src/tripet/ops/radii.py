"""Cutoff functions, and each atom's adaptive radius, in differentiable float64."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tripet.checkpoint.contents import GRID_FIRST_PROBE, GRID_PROBES_PER_WIDTH, Hypers
from tripet.ops.indexing import gather, library_of, numpy_on_cpu, sum_into, tensor_of

SOLVER_ROUNDS = 10
SOLVER_LEAST_SLOPE = 1e-6
_SETTLED_STEP = 1e-13
"""In Å. Once every step is this short, further rounds change only the last bits."""

SMALLEST_RADIUS = 1 / 16
"""The lower bound on an adaptive radius, as a share of the cutoff."""

DEPTH_MARGIN = 1e-9
"""This keeps the cotangent finite at both ends of the transition, where the Bump is already exactly 0 or 1."""


def log_cutoff_weight(depth: Tensor, function: str) -> Tensor:
    """log f, for an edge that lies `depth` cutoff widths inside its radius. The logarithm keeps softmax exact."""
    if function == "Cosine":
        return 2 * torch.sin(math.pi / 2 * depth.clamp(max=1)).log()
    return logsigmoid(bump_logit(depth))


def atom_radii(centres: Tensor, distances: Tensor, atoms: int, hypers: Hypers) -> Tensor:
    if hypers.num_neighbors_adaptive is None:
        return distances.new_full((atoms,), hypers.cutoff)
    method = _solver_radii if hypers.radius_method == "solver" else _grid_radii
    return method(centres, distances, atoms, hypers, hypers.num_neighbors_adaptive)


def bump_logit(depth: Any) -> Any:
    return -2 / library_of(depth).tan(math.pi * depth.clip(DEPTH_MARGIN, 1 - DEPTH_MARGIN))


def bump_logit_slope(logit: Any) -> Any:
    """The derivative of `bump_logit` by the depth, from the logit itself."""
    return (4 + logit * logit) * (math.pi / 2)


def _solver_radii(centres: Tensor, distances: Tensor, atoms: int, hypers: Hypers, wanted: float) -> Tensor:
    """The model was trained with exactly these steps, converged or not, and a gradient through the last one alone."""
    last = solver_rounds(numpy_on_cpu(centres), numpy_on_cpu(distances.detach()), atoms, hypers, wanted)
    radii, inside, rest, slope = map(tensor_of, (last.radii, last.inside, last.rest, last.slope))
    owners = gather(centres, inside)
    logits = bump_logit((gather(radii, owners) - gather(distances, inside)) / hypers.cutoff_width_adaptive)
    radii = radii - (sum_into(atoms, owners, logits.sigmoid()) + rest) / slope
    if radii.requires_grad:
        radii.register_hook(_refuse_second_derivatives)
    return radii.clamp(SMALLEST_RADIUS * hypers.cutoff, hypers.cutoff)


class LastRound(NamedTuple):
    """The solver's state before its last Newton step, which leads to `radii - step`. It seeks the zero of an excess."""

    radii: Any
    step: Any
    rest: Any
    """The part of the excess, which is the smooth count of neighbours over the wanted one, that no pair adds."""
    slope: Any
    """The derivative of the whole excess by the radius."""
    inside: Any
    """The indices of the pairs inside `radii`."""
    slopes: Any
    """What each of those pairs adds to `slope`."""


def solver_rounds(centres: Any, distances: Any, atoms: int, hypers: Hypers, wanted: float) -> LastRound:
    """Newton's method with bisection for each atom's radius, on tensors or on NumPy's arrays, without a gradient."""
    cutoff, width, library = hypers.cutoff, hypers.cutoff_width_adaptive, library_of(distances)
    low = library.zeros(atoms, dtype=distances.dtype, device=distances.device)
    high, radii = low + cutoff, low + cutoff / 2
    for rounds_left in range(SOLVER_ROUNDS, -1, -1):
        gaps = radii[centres] - distances
        (inside,) = library.where(gaps > 0)
        owners, logits = centres[inside], bump_logit(gaps[inside] / width)
        weights = 0.5 + library.tanh(logits / 2) / 2
        slopes = weights * (1 - weights) * bump_logit_slope(logits) / width
        rest = wanted * ((radii / cutoff) ** 3 - 1)
        slope = (sum_into(atoms, owners, slopes) + 3 * wanted / cutoff**3 * radii * radii).clip(min=SOLVER_LEAST_SLOPE)
        step = (sum_into(atoms, owners, weights) + rest) / slope
        if not rounds_left or (abs(step) < _SETTLED_STEP).all():
            break
        is_short, newton = step <= 0, radii - step
        low, high = library.where(is_short, radii, low), library.where(is_short, high, radii)
        radii = library.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    return LastRound(radii, step, rest, slope, inside, slopes)


def _refuse_second_derivatives(gradient: Tensor) -> None:
    # Grad mode is on during a backward pass only if that pass is itself being recorded.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the adaptive radii are right only to first order, so they cannot be differentiated twice; "
            "tripet.hessian takes differences of forces instead"
        )


def _grid_radii(centres: Tensor, distances: Tensor, atoms: int, hypers: Hypers, wanted: float) -> Tensor:
    count, per_width = hypers.grid_probes, GRID_PROBES_PER_WIDTH
    spacing = hypers.cutoff_width_adaptive / per_width
    # A neighbour counts partly at the first few probes past it, and fully at all later ones.
    place = (distances - GRID_FIRST_PROBE) / spacing
    first = place.detach().floor().long() + 1
    partial = first[:, None] + torch.arange(per_width, device=first.device)
    weights = bump_logit((partial - place[:, None]) / per_width).sigmoid() * (partial >= 0)

    def tally(owners: Tensor, probes: Tensor, values: Tensor) -> Tensor:
        slots = owners * (count + 1) + probes.clamp(0, count)
        return sum_into(atoms * (count + 1), slots.flatten(), values.flatten()).view(atoms, count + 1)[:, :count]

    neighbors = tally(centres[:, None], partial, weights)
    neighbors = neighbors + tally(centres, first + per_width, torch.ones_like(distances)).cumsum(1)
    steps = torch.arange(count, dtype=distances.dtype, device=distances.device)
    excess = neighbors + wanted * ((steps / (count - 1)) ** 3 - 1)
    (slope,) = torch.gradient(excess, dim=1)
    return ((-((excess / slope) ** 2) / 2).softmax(1) * (GRID_FIRST_PROBE + spacing * steps)).sum(1)
