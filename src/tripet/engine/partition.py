"""Cut a step's centre atoms into ranges: one for each rank, and within it, parts that fit in memory."""

from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tripet.engine.ranks import Ranks
from tripet.ops.protocol import Part


def cut(costs: np.ndarray, atoms: slice, pieces: int) -> np.ndarray:
    """Boundaries of `pieces` ranges of nearly equal cost. `costs[i]` is the cost of all atoms before atom i."""
    return costs.searchsorted(np.linspace(costs[atoms.start], costs[atoms.stop], pieces + 1).round())


def parts_between(boundaries: np.ndarray, starts: np.ndarray) -> list[Part]:
    ranges = pairwise(np.unique(boundaries).tolist())
    return [Part(slice(first, end), slice(int(starts[first]), int(starts[end]))) for first, end in ranges]


class EdgeExchange:
    """A rank's edge tokens are one array: its own edges, then copies of the other ranks' reverses of them."""

    def __init__(self, reverse: Tensor, rank_edges: np.ndarray, ranks: Ranks | None) -> None:
        rank = ranks.rank if ranks else 0
        self._ranks, self._first, end = ranks, int(rank_edges[rank]), int(rank_edges[rank + 1])
        reverse = reverse[self._first : end].long()
        outside = ((reverse < self._first) | (reverse >= end)).nonzero()[:, 0]
        owners = torch.bucketize(reverse[outside], torch.from_numpy(rank_edges[1:]).to(reverse), right=True)
        # Each pair of ranks lists the edges between them in the sender's order.
        self._sent = outside[owners.argsort(stable=True)]
        self._counts = owners.bincount(minlength=len(rank_edges) - 1).tolist()
        self._own, self.rows = len(reverse), len(reverse) + len(outside)
        self._reverse = reverse - self._first
        self._reverse[outside[reverse[outside].argsort()]] = torch.arange(self._own, self.rows, device=reverse.device)
        self.bytes_sent = 0

    def own(self, part: Part) -> slice:
        return slice(part.edges.start - self._first, part.edges.stop - self._first)

    def reverse(self, part: Part) -> Tensor:
        return self._reverse[self.own(part)]

    def fill_copies(self, tokens: Tensor) -> None:
        if self._ranks:
            tokens[self._own :] = self._swap(tokens[self._sent], self._ranks)

    def return_gradients(self, gradients: Tensor) -> None:
        if self._ranks:
            gradients[self._sent] += self._swap(gradients[self._own :], self._ranks)

    def _swap(self, rows: Tensor, ranks: Ranks) -> Tensor:
        outgoing = rows.to(ranks.wire)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, self._counts, self._counts)
        self.bytes_sent += outgoing.nbytes
        return incoming.to(rows.device)
