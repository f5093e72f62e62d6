"""What `tripet.nn.convert` does for upstream's own PET network: its force error, and its whole step."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from ase import Atoms

from tripet import nn
from tripet.bench.cases import Case
from tripet.bench.peer import checkpoint_file
from tripet.bench.timing import seconds, time_in_turns
from tripet.numerics.selection import select_device
from tripet.numerics.torch_state import exact_arithmetic


def run_drop_in(
    name: str, case: Case, precisions: Sequence[str], settings: dict[str, Any], budget: float
) -> Iterator[dict[str, Any]]:
    """The first row is the unconverted network. A step is forward and backward; the neighbour list is not timed."""
    from metatrain.utils.io import load_model
    from vesin import ase_neighbor_list

    atoms, device = case.single_structure(), select_device(settings.get("device"))
    with checkpoint_file(case.load_model(settings.get("version"))) as path, warnings.catch_warnings(action="ignore"):
        loaded = load_model(str(path))
    network = getattr(loaded, "model", loaded).backend.to(device).eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, torch.nn.RMSNorm):
            layer.eps = torch.finfo(torch.float32).eps  # Or float64 would be another function.
    # On this grid FP32 forms edge vectors exactly, so that only the network's arithmetic differs.
    positions, cell = (np.round(values * 2**16) / 2**16 for values in (atoms.positions, atoms.cell.array))
    atoms = Atoms(atoms.numbers, positions, cell=cell, pbc=atoms.pbc)
    pairs = (array.astype(np.int64) for array in ase_neighbor_list("ijS", atoms, network.cutoff))
    inputs = [torch.from_numpy(array).to(device) for array in (positions, cell[None], atoms.numbers, *pairs)]
    exact = _forces(copy.deepcopy(network).double(), *inputs)
    networks = {"unconverted": network} | {precision: copy.deepcopy(network) for precision in precisions}
    for precision in precisions:
        nn.convert(networks[precision], precision, settings.get("strategy"))
    steps = {contender: partial(_forces, own, *inputs) for contender, own in networks.items()}
    errors = {contender: float(np.sqrt(np.mean((step() - exact) ** 2))) for contender, step in steps.items()}
    timed = steps if device.type == "cuda" else {"unconverted": steps["unconverted"]}
    times = time_in_turns({contender: partial(seconds, step) for contender, step in timed.items()}, budget, 1)
    for contender, error in errors.items():
        row = {"case": name, "atoms": len(atoms), "contender": contender, "force_error": error}
        yield row | times.get(contender, {})


def _forces(network: Any, *inputs: torch.Tensor) -> np.ndarray:
    like, (numbers, centres, neighbors, shifts) = next(network.parameters()), inputs[2:]
    positions, cell = inputs[0].to(like, copy=True).requires_grad_(), inputs[1].to(like)
    systems = torch.zeros_like(numbers)
    with exact_arithmetic(like.device):
        graph = network.preprocess(positions, centres, neighbors, numbers, cell, shifts, systems, 1.0)
        energies = network.predict(*network.calculate_features(graph), graph, cell, systems, ["energy"])[0]["energy"][0]
        return -torch.autograd.grad(energies.double().sum(), positions)[0].double().numpy(force=True)
