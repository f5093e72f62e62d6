"""The fused step on whatever can run it here: a GPU, or else Triton's interpreter."""

import torch

import tripet
from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.reader import read_checkpoint

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class FusedPotential(tripet.Potential):
    def __init__(self, model, precision="fp16x3"):
        super().__init__(model if isinstance(model, Checkpoint) else read_checkpoint(model), None, DEVICE, precision)

    def _make_step(self, target, precision):
        from tripet.engine.fused_step import FusedStep
        from tripet.kernels.launch import Card

        return FusedStep(self.checkpoint, target, precision, Card.of(DEVICE))
