"""The processes of a `torchrun` job."""

import atexit
import os
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tripet.numerics.selection import select_device


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device

    @property
    def wire(self) -> torch.device:
        """Where a tensor must be to be sent: gloo goes through the host."""
        return self.device if dist.get_backend() == "nccl" else torch.device("cpu")


def join_ranks(device: str | torch.device | None = None) -> Ranks | None:
    """Join the job's process group, or use the one that exists. None outside `torchrun`.

    Unless `device` names one GPU, each rank takes its own. NCCL refuses ranks that share a GPU, so they use gloo.
    """
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ:
        return None
    chosen, backend = select_device(device), "gloo"
    if chosen.type == "cuda":
        cards = torch.cuda.device_count()
        if device is None or torch.device(device).index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", chosen.index)) % cards)
            backend = "nccl" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= cards else "gloo"
        torch.cuda.set_device(chosen)
    if not dist.is_initialized():
        dist.init_process_group(backend)
        atexit.register(_leave)
    return Ranks(dist.get_rank(), dist.get_world_size(), chosen)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
