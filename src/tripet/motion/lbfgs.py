"""L-BFGS in its compact form, with damped pairs, and backtracking from a step that raised the energy."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from tripet.motion.algebra import assign, times
from tripet.motion.coordinates import Coordinates
from tripet.motion.optimizer import MAX_MOVE, Move
from tripet.motion.single_point import StepResults
from tripet.motion.state import DeviceState, Role, per_coordinate, per_structure

_SLOTS = 21
"""The history is a ring of pairs. The slot at its head is never read, so that every step may write to it."""
_FIRST_GAMMA = 1 / 20
"""In Å²/eV: the inverse of the stiffness that the first step assumes."""
_CELL_SCALE = 1.5
"""In Å, times the root of the number of atoms. It makes a solid's cell about as stiff as its atoms."""
_MAX_STRAIN, _LEAST_MOVE = 0.05, 1e-12
_LEAST_CURVATURE = 0.2
"""Powell's damping: a pair keeps this much of the curvature that was expected, so steps grow away from a saddle."""
_FORGETTING = 0.5
"""The fraction by which each accepted step moves the threshold toward its own enthalpy."""
_ENERGY_NOISE = 1e-6
"""FP32's rounding of an energy, in eV, times the root of the number of atoms."""
_SHORT_MOVE = 0.02
"""In Å. Over so short a move the forces tell the change in energy better than a rounded energy does."""


@dataclass
class LbfgsState:
    """As in Nocedal and Wright, a pair is a step s and the change y of the gradient over it."""

    s: Annotated[Tensor, per_coordinate("lbfgs_s", _SLOTS, 3)]
    y: Annotated[Tensor, per_coordinate("lbfgs_y", _SLOTS, 3)]
    sy: Annotated[Tensor, per_structure("lbfgs_sy", _SLOTS)]
    inverse_r: Annotated[Tensor, per_structure("lbfgs_inverse_r", _SLOTS, _SLOTS)]
    """The inverse of the triangular matrix R, which holds s[i] · y[j] where pair i is no newer than pair j."""
    head: Annotated[Tensor, per_structure("lbfgs_head", dtype=torch.int64)]
    gamma: Annotated[Tensor, per_structure("lbfgs_gamma")]
    """The initial inverse Hessian is this multiple of the identity."""
    forces: Annotated[Tensor, per_coordinate("lbfgs_forces", 3)]
    enthalpy: Annotated[Tensor, per_structure("lbfgs_enthalpy")]
    """This and `forces` are those of the accepted geometry."""
    step: Annotated[Tensor, per_coordinate("lbfgs_step", 3)]
    fraction: Annotated[Tensor, per_structure("lbfgs_step_fraction")]
    length: Annotated[Tensor, per_structure("lbfgs_step_length")]
    """`step` leads to the trial geometry. It is `fraction` of the quasi-Newton step, and this is its longest move."""
    threshold: Annotated[Tensor, per_structure("lbfgs_threshold")]
    ceiling: Annotated[Tensor, per_structure("lbfgs_ceiling")]
    """A trial must fall below `threshold`, a running mean, and never exceed this: the start's enthalpy plus noise."""
    rejections: Annotated[Tensor, per_structure("lbfgs_rejections", dtype=torch.int64)]


class Lbfgs:
    def __init__(self, state: DeviceState, coordinates: Coordinates) -> None:
        self._state, self._coordinates = state.add(LbfgsState, Role.HISTORY), coordinates
        self._sizes, self._slots = coordinates.sizes, torch.arange(_SLOTS, device=state.device)

    def cell_scales(self) -> Tensor:
        return _CELL_SCALE * self._sizes.double().sqrt()

    def advance(self, forces: Tensor, enthalpy: Tensor, call: StepResults, is_first: Tensor) -> Move:
        state, dot, spread = self._state, self._coordinates.dot, self._coordinates.spread
        slope_before, slope = dot(state.forces, state.step), dot(forces, state.step)
        assign(state.ceiling, is_first, enthalpy.add(self._sizes.double().sqrt(), alpha=_ENERGY_NOISE))
        falls = (enthalpy < state.threshold) | ((state.length < _SHORT_MOVE) & (slope_before + slope > 0))
        accepted = call.valid & (is_first | (falls & (enthalpy <= state.ceiling)))
        rejected = call.active & ~accepted
        # A rejected step is shortened to the lowest point of the parabola through both enthalpies.
        back = slope_before / (2 * (enthalpy - state.enthalpy + slope_before))
        back = back.nan_to_num_().mul_(call.valid).clamp_(0.1, 0.5)
        state.rejections.add_(rejected).masked_fill_(accepted, 0)

        state.gamma.masked_fill_(is_first, _FIRST_GAMMA)
        self._add_pair(forces, slope_before, slope, accepted & ~is_first)
        assign(state.threshold, accepted, enthalpy.where(is_first, state.threshold.lerp(enthalpy, _FORGETTING)))
        assign(state.enthalpy, accepted, enthalpy)
        assign(state.forces, spread(accepted), forces)

        # After two rejections the history is dropped, and the search starts again from the forces alone.
        afresh = rejected & (state.rejections == 2)
        state.inverse_r.masked_fill_(afresh[:, None, None], 0)
        direction = self._direction()
        of_atoms, of_cell = self._coordinates.longest(direction)
        length = of_atoms.maximum(of_cell * (MAX_MOVE / _MAX_STRAIN) / self.cell_scales())
        allowed = (state.length * back).where(rejected, MAX_MOVE)
        fraction = (allowed / length).clamp_(max=1)
        assign(state.fraction, call.active, fraction)
        assign(state.length, call.active, length * fraction)
        assign(state.step, spread(call.active), direction * spread(fraction))
        return Move(accepted, call.active, ~(state.length > _LEAST_MOVE), is_first & ~call.valid, state.step)

    def _add_pair(self, forces: Tensor, slope_before: Tensor, slope: Tensor, which: Tensor) -> None:
        state, dot, spread = self._state, self._coordinates.dot, self._coordinates.spread
        expected, found = state.fraction * slope_before, slope_before - slope
        curvature = found.maximum(_LEAST_CURVATURE * expected)
        weight = ((expected - curvature) / (expected - found)).where(found < curvature, 1)
        y = (state.forces * spread(state.fraction)).lerp_(state.forces - forces, spread(weight))
        which = which & (curvature > 0)
        head = spread(state.head)[:, None].expand(-1, 1, 3)
        state.s.scatter_(1, head, state.step[:, None])
        state.y.scatter_(1, head, y.nan_to_num_()[:, None])

        is_new = (self._slots == state.head[:, None]) & which[:, None]
        column = is_new.double() - times(dot(state.s, y[:, None]), state.inverse_r.mT)
        torch.where(is_new[:, None], (column / curvature[:, None])[:, :, None], state.inverse_r, out=state.inverse_r)
        torch.where(is_new, curvature[:, None], state.sy, out=state.sy)
        assign(state.gamma, which, curvature / dot(y, y))
        state.head.add_(which).remainder_(_SLOTS)
        # The inverse of a triangular matrix loses its oldest pair by losing that row and column.
        is_head = self._slots == state.head[:, None]
        state.inverse_r.masked_fill_(is_head[:, None] | is_head[:, :, None], 0)

    def _direction(self) -> Tensor:
        """The two loops of the usual recursion, each as one product with the triangular inverse."""
        state, dot, spread = self._state, self._coordinates.dot, self._coordinates.spread
        first = times(dot(state.s, state.forces[:, None]), state.inverse_r.mT)
        rest = (state.forces - (state.y * spread(first)).sum(1)) * spread(state.gamma)
        second = times(state.sy * first - dot(state.y, rest[:, None]), state.inverse_r)
        return rest + (state.s * spread(second)).sum(1)
