"""Attention and its gradient for `CpuOps`, as a few batches of dense products."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tripet.backends.cpu.affine import padded_count

_LENGTH_STEP = 4
"""Products and softmax are quicker over a multiple of this many tokens."""

_GROUP_COST = 4000
"""The cost of the calls for one more group, as the number of one head's logits that take as long."""


Gradients = Callable[[Tensor, Tensor], tuple[Sequence[Tensor], np.ndarray]]


class TokenLayout:
    """Atoms in groups, each padded to one length. A slot is one head of one token, in (atom, head, token) order."""

    def __init__(self, centres: np.ndarray, atoms: int, log_weights: np.ndarray, heads: int) -> None:
        self._heads, self._row_counts = heads, [padded_count(atoms), padded_count(len(centres))]
        self._edges = slice(self._row_counts[0], self._row_counts[0] + len(centres))
        self._blank = blank = sum(self._row_counts)  # Padding reads a row of zeros, after the nodes and the edges.
        by_row = np.zeros(blank + 1, np.float32)
        by_row[self._edges], by_row[blank] = log_weights, -np.inf
        owners = np.concatenate([np.arange(atoms), centres])
        by_atom, counts = owners.argsort(kind="stable"), np.bincount(owners)
        by_atom[by_atom >= atoms] += self._edges.start - atoms
        starts, self._tokens = counts.cumsum() - counts, []
        lengths = counts + -counts % _LENGTH_STEP
        for members in _groups(lengths):
            places = np.arange(lengths[members[0]])
            rows = by_atom.take(starts[members, None] + places, mode="clip")
            self._tokens.append(np.where(places < counts[members, None], rows, blank))
        self._shapes = [(len(rows) * heads, rows.shape[1]) for rows in self._tokens]
        self._log_weights = [torch.from_numpy(by_row[rows].repeat(heads, 0)[:, None]) for rows in self._tokens]
        # Index arrays give the row and the head in each slot, and the slot of each row and head.
        each_head, thirds = np.arange(heads)[:, None], np.arange(3)[:, None]
        pieces = np.concatenate([heads * rows[:, None] + each_head for rows in self._tokens], axis=None)
        wide = np.concatenate([3 * heads * rows[:, None] + each_head for rows in self._tokens], axis=None)
        slots = np.zeros((blank + 1) * heads, np.int64)
        slots[pieces] = np.arange(len(pieces))
        slots = slots[:-heads]
        self._to_slots = {1: torch.from_numpy(pieces), 3: torch.from_numpy((wide + heads * thirds).ravel())}
        wide = slots.reshape(-1, 1, heads) + len(pieces) * thirds
        self._to_rows = {1: torch.from_numpy(slots), 3: torch.from_numpy(wide.ravel())}

    def attend(self, nodes: Tensor, edges: Tensor) -> tuple[Sequence[Tensor], Gradients]:
        """The outputs, and a function from their gradients to those of the inputs and the edges' log weights."""
        inputs = self._in_slots(nodes, edges, 3)
        outputs, saved = inputs.new_empty(inputs.shape[0] // 3, inputs.shape[1]), []
        for (query, key, value), (out,), log_weights in zip(
            self._split(inputs, 3), self._split(outputs, 1), self._log_weights, strict=True
        ):
            shares = torch.baddbmm(log_weights, query, key.mT).softmax(2)
            torch.bmm(shares, value, out=out)
            saved.append((query, key, value, shares))

        def backward(of_nodes: Tensor, of_edges: Tensor) -> tuple[Sequence[Tensor], np.ndarray]:
            incoming, outgoing = self._in_slots(of_nodes, of_edges, 1), torch.empty_like(inputs)
            of_weights = np.empty(self._blank + 1)
            for (query, key, value, shares), (of_out,), (of_query, of_key, of_value), rows in zip(
                saved, self._split(incoming, 1), self._split(outgoing, 3), self._tokens, strict=True
            ):
                of_logits = torch._softmax_backward_data(torch.bmm(of_out, value.mT), shares, 2, shares.dtype)
                torch.bmm(of_logits, key, out=of_query)
                torch.bmm(of_logits.mT, query, out=of_key)
                torch.bmm(shares.mT, of_out, out=of_value)
                of_weights[rows] = of_logits.view(len(rows), -1, rows.shape[1]).sum(1).numpy()
            return self._in_rows(outgoing, 3), of_weights[self._edges]

        return self._in_rows(outputs, 1), backward

    def _in_slots(self, nodes: Tensor, edges: Tensor, sections: int) -> Tensor:
        """Reorder rows into slots. A row has one section, or three for Q, K and V, each with a piece for each head."""
        width = nodes.shape[1]
        pieces = torch.cat([nodes, edges, nodes.new_zeros(1, width)]).view(-1, width // (sections * self._heads))
        return pieces.index_select(0, self._to_slots[sections])

    def _in_rows(self, values: Tensor, sections: int) -> Sequence[Tensor]:
        return values.index_select(0, self._to_rows[sections]).view(self._blank, -1).split_with_sizes(self._row_counts)

    def _split(self, values: Tensor, sections: int) -> list[list[Tensor]]:
        """For each group, a view of each section."""
        (count, width), start, groups = values.shape, 0, []
        for batch, length in self._shapes:
            shape, strides = (batch, length, width), (length * width, width, 1)
            firsts = range(start, count, count // sections)
            groups.append([values.as_strided(shape, strides, first * width) for first in firsts])
            start += batch * length
        return groups


def _groups(counts: np.ndarray) -> list[np.ndarray]:
    """Group the atoms by falling count of tokens. A group ends where its padding would cost more than another group."""
    order = np.argsort(-counts, kind="stable")
    logits, groups = counts[order] ** 2, []
    while len(order):
        size = (logits[0] - logits).cumsum().searchsorted(_GROUP_COST)
        groups.append(order[:size])
        order, logits = order[size:], logits[size:]
    return groups
