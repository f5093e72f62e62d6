"""One force call in plain torch, differentiated by autograd."""

from functools import partial

import numpy as np
import torch
from torch.profiler import record_function

from tripet.checkpoint.contents import Checkpoint
from tripet.graph.batch import Batch
from tripet.graph.search import search_on_host
from tripet.graph.skin import SkinnedList
from tripet.model.folding import fold
from tripet.model.wiring import run_network
from tripet.numerics.precisions import Precision
from tripet.numerics.torch_state import exact_arithmetic
from tripet.ops.edges import forces_and_virials, pairs_within, select_edges
from tripet.ops.indexing import sum_into
from tripet.ops.plain import PlainOps, prepare
from tripet.ops.zbl import zbl_energies


class PlainStep:
    def __init__(self, checkpoint: Checkpoint, target: str, precision: Precision, device: torch.device) -> None:
        network = self._network = fold(checkpoint, target, partial(prepare, precision=precision, device=device))
        self._precision, self._device = precision, device
        self.neighbors = SkinnedList(network.reach, partial(search_on_host, device=device))

    def __call__(self, batch: Batch) -> np.ndarray:
        network, device, atoms = self._network, self._device, len(batch.positions)
        with torch.inference_mode(False), torch.enable_grad(), exact_arithmetic(device):
            elements = torch.from_numpy(batch.element_rows).to(device, torch.int64)
            conditions = torch.from_numpy(batch.per_atom(batch.condition_rows)).to(device, torch.int64)
            candidates = self.neighbors.candidates(batch)
            with record_function("tripet.graph"):
                pairs = pairs_within(network.reach, batch, candidates)
                edges = select_edges(pairs, atoms, network.hypers)
            ops = PlainOps(edges, elements, conditions, self._precision)
            run_network(network, ops)
            energies = ops.energies + network.composition.to(device)[elements]
            if network.zbl is not None:
                constants = network.zbl.to(device)[elements[pairs.centres], elements[pairs.neighbors]]
                energies = energies + sum_into(atoms, pairs.centres, zbl_energies(constants, pairs.distances))
            (gradients,) = torch.autograd.grad(energies.sum(), pairs.vectors)
            table = torch.cat([energies.detach()[:, None], forces_and_virials(pairs, gradients, atoms)], dim=1)
        return table.cpu().numpy()
