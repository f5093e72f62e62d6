"""The processes of a `torchrun` or MPI job."""

import atexit
import os
import socket
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from tripet.numerics.selection import select_device


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    wire: torch.device
    """The device that a tensor must be on to be sent to another rank."""


def join_ranks(
    device: str | torch.device | None = None, rendezvous: tuple["dist.Store", int, int] | None = None
) -> Ranks | None:
    """Join the job's process group, or use the one that exists. None outside `torchrun`, unless given a `rendezvous`.

    That is a store, this rank and the number of ranks. NCCL refuses ranks that share a GPU, so they use gloo.
    """
    if not (dist.is_initialized() or rendezvous or "WORLD_SIZE" in os.environ):
        return None
    chosen = take_device(device)
    if not dist.is_initialized():
        store, rank, size = rendezvous or next(dist.rendezvous("env://"))
        store.set(f"tripet/card/{rank}", _card_name(chosen))
        cards = [store.get(f"tripet/card/{other}").decode() for other in range(size)]
        dist.init_process_group(
            "nccl" if _has_card_for_each(cards) else "gloo", store=store, rank=rank, world_size=size
        )
        atexit.register(_leave)
    return Ranks(dist.get_rank(), dist.get_world_size(), chosen, _wire(chosen))


def take_device(device: str | torch.device | None) -> torch.device:
    """Choose this rank's device, and make it current. Unless `device` names one GPU, each rank takes its own."""
    chosen = select_device(device)
    if chosen.type == "cuda":
        if device is None or torch.device(device).index is None:
            chosen = _own_card()
        torch.cuda.set_device(chosen)
    return chosen


def _wire(device: torch.device) -> torch.device:
    """The device that the group sends from. A group made with no backend named carries only GPU tensors, if it can."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
    if "cpu" not in backends:
        return device if device.type == "cuda" else _own_card()
    cards = [""] * dist.get_world_size()
    if backends.get("cuda") == "nccl":
        dist.all_gather_object(cards, _card_name(device))
    return device if _has_card_for_each(cards) else torch.device("cpu")


def _own_card() -> torch.device:
    local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", local_rank % torch.cuda.device_count())


def _card_name(device: torch.device) -> str:
    """A GPU's host and PCI address. An index would not do: with Slurm's `--gpus-per-task=1`, each card is `cuda:0`."""
    if device.type != "cuda":
        return ""
    card: Any = torch.cuda.get_device_properties(device)  # Older releases of torch do not annotate the PCI address.
    return f"{socket.gethostname()} {card.pci_domain_id}:{card.pci_bus_id}:{card.pci_device_id}"


def _has_card_for_each(cards: list[str]) -> bool:
    return all(cards) and len(set(cards)) == len(cards)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
