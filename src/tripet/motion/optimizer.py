"""What a relaxation asks of an optimiser."""

from typing import NamedTuple, Protocol

from torch import Tensor

from tripet.motion.single_point import StepResults

MAX_MOVE = 0.2
"""The longest move in one step, in Å."""


class Move(NamedTuple):
    """An optimiser's answer for each structure. It means nothing for those that were not in the force call."""

    accepted: Tensor
    """Whether the trial geometry becomes the accepted one."""
    ends_step: Tensor
    """Whether the force call completes a step, so that the relaxation may end here."""
    stuck: Tensor
    """Whether no move is left to try."""
    failed: Tensor
    """Whether the force call was flagged, and the optimiser cannot step back from it."""
    shift: Tensor
    """The change of the coordinates from the accepted geometry to the next trial."""


class Optimizer(Protocol):
    def cell_scales(self) -> Tensor:
        """The lengths, in Å, that multiply the cells' deformations to give their coordinates."""

    def advance(self, forces: Tensor, enthalpy: Tensor, call: StepResults, is_first: Tensor) -> Move:
        """Choose the next move. It changes the state of the active structures only."""
