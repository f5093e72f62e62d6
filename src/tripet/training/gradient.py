"""The gradient of a loss on energies, forces and stress, from first derivatives alone.

After a force call, the loss's derivatives are known: a by a structure's energy E, r by each dE/dx, and s by dE/dstrain.
Its gradient by the weights is that of a E + D E, where D E is the energy's derivative along the direction (r, s).
D E is taken as a central difference: two copies of each structure are moved by ±h r and strained by ±h s, and their
energies are seeded with a/2 ± 1/(2h). Rounding grows as 1/h, so this needs FP32's accuracy.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tripet.engine.core import Core, Pass
from tripet.engine.engine import outputs_for
from tripet.engine.heads import Request
from tripet.engine.passes import run_forward, run_whole
from tripet.model.network import Network
from tripet.ops.protocol import EdgeSet, NeighborList, Pairs
from tripet.structures.system import Outputs, System
from tripet.structures.voigt import from_voigt
from tripet.training.dataset import Labels, owners_of, times
from tripet.training.loss import Loss, Predictions

LARGEST_MOVE = 2e-3
"""In Å. The error of the difference grows as its square, and that of rounding as its inverse. They meet about here."""

_EDGE_LENGTH = 4.0
"""In Å. A strain counts by how far it moves the end of such an edge."""

_PLAIN_STEP = Request()


@dataclass
class Room:
    """The neighbour lists and the room for edges of a piece, and of its two copies."""

    own: NeighborList
    copies: NeighborList
    edges: int


def add_gradient(
    core: Core, room: Room, system: System, labels: Labels, loss: Loss, counts: Tensor, move: float = LARGEST_MOVE
) -> tuple[Tensor, Tensor]:
    """Add one piece's gradient to the leaves that the core's weights were folded from. Gives its loss and flags."""
    predicted, flags = _predict(core, room, system, loss)
    leaves = [values.requires_grad_() for values in (*predicted.by_gradient, *predicted.direct.values())]
    with torch.enable_grad():
        value = loss(predicted, labels, counts)
    by_energy, by_force, by_stress, *by_direct = torch.autograd.grad(value, leaves)

    atoms, volumes = len(system.positions), predicted.volumes[:, None, None]
    owners, strains = owners_of(system.starts, atoms), from_voigt(by_stress)
    strains = (strains + strains.diagonal(dim1=1, dim2=2).diag_embed()) / torch.where(volumes > 0, 2 * volumes, 1)
    sizes = _EDGE_LENGTH * torch.linalg.matrix_norm(strains)
    rates = sizes.scatter_reduce(0, owners, by_force.norm(dim=1), "amax") / move  # 1/h, for each structure.
    steps = torch.where(rates > 0, 1 / rates, 0)
    moves = (times(system.positions, strains[owners]) - by_force) * steps[owners, None]
    copies, rows, signs = _two_copies(system, moves, times(system.cells, strains[:, None]) * steps[:, None, None])

    seeds = {"energy": ((by_energy[owners][rows] + signs * rates[owners][rows]) / 2)[:, None]}
    for head, values in zip(predicted.direct, by_direct, strict=True):
        seeds[head] = (values[owners] if head == "stress" else values)[rows] / 2
    _, outputs = _step(core, room.copies, copies, 2 * room.edges, _backward_by_weights(core, seeds))
    return value.detach(), torch.cat([flags, outputs.flags])


def _predict(core: Core, room: Room, system: System, loss: Loss) -> tuple[Predictions, Tensor]:
    pooled = core.new_pooled(0, loss.direct)  # The network is not run on an empty piece.

    def run(network: Network[Any], edges: EdgeSet, *_: object) -> None:
        pooled.update(core.new_pooled(len(edges.starts) - 1, loss.direct))
        run_whole(network, edges, pooled, True)

    pairs, outputs = _step(core, room.own, system, room.edges, run)
    spare = len(system.positions) - len(pairs.checked.element_rows)
    direct = {head: pooled[head].flatten(1).double() @ core.network.last_layers[head].detach() for head in pooled}
    direct = {
        head: pairs.sum_by_structure(values) if head == "stress" else pad(values, (0, 0, 0, spare))
        for head, values in direct.items()
    }
    by_gradient = Labels(outputs.energy.clone(), outputs.forces.clone(), outputs.stress.clone())
    elements = pad(pairs.checked.element_rows, (0, spare))
    return Predictions(system, outputs.volumes, elements, by_gradient, direct), outputs.flags


def _two_copies(system: System, moves: Tensor, cell_changes: Tensor) -> tuple[System, Tensor, Tensor]:
    """The structures moved forward, then moved back; and for each atom, its row in `system` and its sign."""
    atoms, live = len(system.positions), system.starts[-1]
    places = torch.arange(2 * atoms, device=moves.device)
    rows, signs = torch.where(places < live, places, places - live).clamp(max=atoms - 1), 1 - 2 * (places >= live)
    copies = System(
        positions=system.positions[rows] + signs[:, None] * moves[rows],
        numbers=system.numbers[rows],
        cells=torch.cat([system.cells + cell_changes, system.cells - cell_changes]),
        periodic=system.periodic.repeat(2, 1),
        starts=torch.cat([system.starts, live + system.starts[1:]]),
        charges=system.charges.repeat(2),
        spins=system.spins.repeat(2),
    )
    return copies, rows, signs


def _backward_by_weights(core: Core, seeds: Mapping[str, Tensor]) -> Pass:
    """`seeds` has, for each head, the derivative by each atom's outputs."""

    def run(_: Network[Any], edges: EdgeSet, *__: object) -> None:
        atoms, last_layers = len(edges.starts) - 1, core.network.last_layers
        network = core.seeded({head: own[:atoms] @ last_layers[head].detach().T for head, own in seeds.items()})
        pooled = core.new_pooled(atoms, seeds)
        with torch.enable_grad():
            ops = edges.ops(by_weights=True)
            run_forward(network, ops, pooled)
        roots = ops.backward_by_weights()
        roots += [(last_layers[head], pooled[head].flatten(1).double().T @ seeds[head][:atoms]) for head in seeds]
        # The fold's graph is kept for the next piece.
        torch.autograd.backward([tensor for tensor, _ in roots], [gradient for _, gradient in roots], retain_graph=True)

    return run


def _step(core: Core, neighbors: NeighborList, system: System, edge_room: int, run: Pass) -> tuple[Pairs, Outputs]:
    pairs, readings = neighbors.pairs(system), core.new_output_buffer(system, _PLAIN_STEP)
    core.compute(pairs, edge_room, _PLAIN_STEP, readings, run)
    return pairs, outputs_for(system, _PLAIN_STEP, readings)
