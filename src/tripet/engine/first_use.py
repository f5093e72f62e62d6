"""Compare the kernels with plain float64 before they first give an answer, and remember each pass on disk.

Kernels and their tiles are chosen by a system's size. So the small structure that is checked is given as much room as
the user's system, and runs through the very kernels that will compute it.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import torch
from ase import Atoms
from platformdirs import user_cache_path
from torch import Tensor
from torch.nn.functional import pad

from tripet.atomic import write_atomically
from tripet.backends.kernels.launch import code_version
from tripet.checkpoint.contents import Checkpoint
from tripet.engine.engine import outputs_for
from tripet.engine.heads import Request
from tripet.engine.passes import PartwisePass, run_whole
from tripet.engine.planning import Planner
from tripet.engine.results import Result, collect
from tripet.engine.samples import Values, limits_for, relative_errors, sample_structure, values_of
from tripet.errors import KernelError
from tripet.model.network import Network
from tripet.ops.protocol import EdgeSet, Part
from tripet.structures.capacities import atom_capacity
from tripet.structures.packing import pack

_SAMPLED_VALUES = 64


class FirstUseCheck:
    """Create it before the kernels' weights, so that those are never on the card together with the float64 ones.

    `plain` computes a structure without the kernels, at the precision that it is given. `settings` describes all
    that the results depend on, other than the weights.
    """

    def __init__(
        self, checkpoint: Checkpoint, precision: str, card: str, settings: str, plain: Callable[[str, Atoms], Result]
    ) -> None:
        self._atoms, self._precision, self._plain = sample_structure(checkpoint), precision, plain
        self._subject = f"the {precision} kernels on {card}"
        key = hashlib.sha256(f"{self._subject} {settings} {code_version()} {self._atoms.positions}".encode())
        key.update(_sampled_weights(checkpoint))
        self._path = user_cache_path("tripet") / "checks" / f"{key.hexdigest()}.json"
        self._exact, self._passed = self._remembered() or (self._plain_values("fp64"), [])

    def ensure(self, request: Request, planner: Planner, atoms: int, in_parts: bool) -> None:
        """Raise a `KernelError` unless the kernels for a system, or a part, of this many atoms are right."""
        atoms = atom_capacity(atoms)
        size = f"{atoms} atoms" + (" in a part" if in_parts else "")
        if size in self._passed:
            return
        result = _with_room(self._atoms, atoms, planner, request, in_parts)
        self._judge(relative_errors(values_of(result, self._atoms), self._exact))
        self._passed.append(size)
        record = {"exact": {name: values.tolist() for name, values in self._exact.items()}, "passed": self._passed}
        # Without a cache to write to, the next process checks again.
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(record))

    def _judge(self, errors: dict[str, float]) -> None:
        limits = limits_for(self._precision, errors)
        if not all(errors[name] <= limits[name] for name in errors):
            limits = limits_for(self._precision, errors, relative_errors(self._plain_values("fp32"), self._exact))
        for name, limit in limits.items():
            if not errors[name] <= limit:
                raise KernelError(
                    f"{self._subject} are wrong for this model: their relative error in {name} against float64 is "
                    f"{errors[name]:.1e}, and the limit is {limit:.1e}. To run without them, use precision='fp32' and "
                    "fused=False, or --precision fp32 --no-fused"
                )

    def _plain_values(self, precision: str) -> Values:
        return values_of(self._plain(precision, self._atoms), self._atoms)

    def _remembered(self) -> tuple[Values, list[str]] | None:
        with suppress(OSError, ValueError, KeyError):
            record = json.loads(self._path.read_bytes())
            return {name: np.array(values) for name, values in record["exact"].items()}, record["passed"]
        return None


def _with_room(atoms: Atoms, room: int, planner: Planner, request: Request, in_parts: bool) -> Result:
    """One step on `atoms`, in tensors that are long enough for `room` atoms."""
    core, spare = planner.core, room - len(atoms)
    given = pack([atoms], core.device)
    system = given._replace(positions=pad(given.positions, (0, 0, 0, spare)), numbers=pad(given.numbers, (0, spare)))

    def as_a_part(network: Network, edge_set: EdgeSet, pooled: Mapping[str, Tensor], gradients: bool) -> None:
        part = Part(slice(0, room), slice(0, len(edge_set.reverse)))
        PartwisePass(network, edge_set, [part], None, pooled).run(gradients, keep=False)

    with core.backend.running():
        pairs, buffer = (
            planner.fitted_pairs(system, core.neighbor_list(system)),
            core.new_output_buffer(system, request),
        )
        core.compute(pairs, pairs.count_edges(), request, buffer, as_a_part if in_parts else run_whole)
    outputs = outputs_for(given, request, buffer).mapped(lambda values: values.numpy(force=True))
    return collect(outputs, np.array([0, len(atoms)]))[0]


def _sampled_weights(checkpoint: Checkpoint) -> bytes:
    """A sample of each tensor's values, which tells models apart. Hashing them all would take longer than the check."""
    targets = (tensor for target in checkpoint.targets.values() for tensor in (target.scales, target.composition))
    tensors = [*(weight for weight in checkpoint.weights.values() if weight.is_floating_point()), *targets]
    values = [tensor.detach().flatten() for tensor in tensors if tensor is not None]
    sample = torch.cat([row[:: len(row) // _SAMPLED_VALUES | 1] for row in values]).double()
    return f"{checkpoint.hypers} {checkpoint.elements}".encode() + sample.numpy().tobytes()
