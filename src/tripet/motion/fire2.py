"""FIRE 2.0 (Guénolé and others, 2020), with ASE's parameters and order of operations, so that it takes ASE's steps."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor

from tripet.motion.algebra import assign
from tripet.motion.coordinates import Coordinates
from tripet.motion.optimizer import MAX_MOVE, Move
from tripet.motion.single_point import StepResults
from tripet.motion.state import DeviceState, Role, per_coordinate, per_structure

_FIRST_TIMESTEP, _SHORTEST, _LONGEST = 0.1, 2e-3, 1.0
_GROWTH, _SHRINKAGE = 1.1, 0.5
_FIRST_MIXING, _MIXING_DECAY = 0.25, 0.99
_DELAY = 20
"""The number of steps downhill after which the timestep grows."""


@dataclass
class Fire2State:
    velocity: Annotated[Tensor, per_coordinate("fire2_velocity", 3)]
    timestep: Annotated[Tensor, per_structure("fire2_timestep")]
    mixing: Annotated[Tensor, per_structure("fire2_mixing")]
    downhill_steps: Annotated[Tensor, per_structure("fire2_downhill_steps", dtype=torch.int64)]
    backed_up: Annotated[Tensor, per_structure("fire2_backed_up", dtype=torch.bool)]
    """After going uphill, FIRE2 goes half a step back and needs the forces there, so that step takes two calls."""


class Fire2:
    def __init__(self, state: DeviceState, coordinates: Coordinates) -> None:
        self._state, self._coordinates = state.add(Fire2State, Role.HISTORY), coordinates

    def cell_scales(self) -> Tensor:
        return self._coordinates.sizes.double()

    def advance(self, forces: Tensor, enthalpy: Tensor, call: StepResults, is_first: Tensor) -> Move:
        state, dot, spread = self._state, self._coordinates.dot, self._coordinates.spread
        timestep, mixing, ends_step = state.timestep, state.mixing, ~state.backed_up
        judged = call.active & ends_step & ~is_first
        downhill = judged & (dot(forces, state.velocity) > 0)
        uphill = judged & ~downhill
        state.downhill_steps.add_(downhill).masked_fill_(uphill, 0)
        faster = downhill & (state.downhill_steps > _DELAY)
        assign(timestep, faster, (timestep * _GROWTH).clamp_(max=_LONGEST))
        assign(timestep, uphill, (timestep * _SHRINKAGE).clamp_(min=_SHORTEST))
        timestep.masked_fill_(is_first, _FIRST_TIMESTEP)
        assign(mixing, faster, mixing * _MIXING_DECAY)
        mixing.masked_fill_(is_first | uphill, _FIRST_MIXING)

        velocity = state.velocity.addcmul(spread(timestep), forces)
        steering = mixing * (dot(velocity, velocity) / dot(forces, forces).clamp_(min=1e-300)).sqrt()
        velocity = (velocity * spread(1 - mixing)).addcmul_(forces, spread(steering))
        reach = timestep.minimum(MAX_MOVE / dot(velocity, velocity).sqrt())
        backing = spread(uphill)
        shift = torch.where(backing, state.velocity * spread(-0.5 * timestep), velocity * spread(reach))
        assign(state.velocity, spread(call.active), velocity.masked_fill_(backing, 0))
        assign(state.backed_up, call.active, uphill)
        return Move(call.valid, ends_step, torch.zeros_like(ends_step), ~call.valid, shift)
