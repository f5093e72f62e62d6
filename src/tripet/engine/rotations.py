"""Average a prediction over rotations and reflections, since PET is only nearly equivariant."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tripet.errors import InputError
from tripet.structures.system import Outputs, System
from tripet.structures.voigt import from_voigt, to_voigt

_LEBEDEV_ORDERS = (*range(3, 32, 2), *range(35, 132, 6))
_BY_STRUCTURE = ("energy", "stress", "uncertainty")


def check_order(order: int | None, batch_size: int | None) -> None:
    if order is not None and order not in range(_LEBEDEV_ORDERS[-1] + 1):
        raise InputError(f"the rotational average's order is a whole number from 0 to 131, not {order!r}")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"the rotational average's batch size must be positive, not {batch_size}")


class RotationalAverage:
    """A quadrature over O(3): a Lebedev grid of axes, 2 order + 1 turns about each, and their inversions."""

    def __init__(self, order: int, batch_size: int | None, batch_atoms: int, device: torch.device) -> None:
        rotations, weights = _rotations(order) if order else (np.eye(3)[None], np.ones(1))
        self._matrices = torch.from_numpy(np.concatenate([rotations, -rotations])).to(device)
        self._weights = torch.from_numpy(np.tile(weights / weights.sum() / 2, 2)).to(device)
        self._batch_size, self._batch_atoms = batch_size or len(self._weights), batch_atoms

    def __call__(self, compute: Callable[[System], Outputs], system: System) -> Outputs:
        """The mean outputs, with their `spreads`. As many rotations as fit in a batch are computed in one step."""
        atoms, structures = int(system.starts[-1]), len(system.cells)
        most = max(1, min(self._batch_size, self._batch_atoms // max(atoms, structures)))
        steps = -(-len(self._weights) // most)
        flags = system.starts.new_zeros(structures)
        first: dict[str, Tensor] = {}
        means: dict[str, Tensor] = {}
        squares: dict[str, Tensor] = {}
        for matrices, weights in zip(
            self._matrices.tensor_split(steps), self._weights.tensor_split(steps), strict=True
        ):
            outputs = compute(_turned(system, atoms, matrices))
            flags = torch.maximum(flags, outputs.flags.view(-1, structures).amax(0))
            for name, samples in _turned_back(outputs, matrices).items():
                # Summing offsets from the first sample keeps the variance from being lost to cancellation.
                offsets = samples - first.setdefault(name, samples[0].clone())
                means[name] = means.get(name, 0) + torch.tensordot(weights, offsets, 1)
                squares[name] = squares.get(name, 0) + torch.tensordot(weights, offsets**2, 1)

        def padded(name: str, values: Tensor) -> Tensor:
            spare = 0 if name in _BY_STRUCTURE else len(system.positions) - atoms
            return pad(values, (0, 0) * (values.ndim - 1) + (0, spare))

        averages = {name: padded(name, first[name] + means[name]) for name in first}
        spreads = {name: padded(name, (squares[name] - means[name] ** 2).clamp(min=0).sqrt()) for name in first}
        return Outputs(flags=flags, volumes=outputs.volumes[:structures], **averages, spreads=spreads)


def _turned(system: System, atoms: int, matrices: Tensor) -> System:
    copies = len(matrices)
    offsets = atoms * torch.arange(copies + 1, dtype=torch.int32, device=matrices.device)
    return System(
        positions=(system.positions[:atoms] @ matrices.mT).flatten(0, 1),
        numbers=system.numbers[:atoms].repeat(copies),
        cells=(system.cells @ matrices.mT[:, None]).flatten(0, 1),
        periodic=system.periodic.repeat(copies, 1),
        starts=torch.cat([(offsets[:-1, None] + system.starts[:-1]).flatten(), offsets[-1:]]),
        charges=system.charges.repeat(copies),
        spins=system.spins.repeat(copies),
    )


def _turned_back(outputs: Outputs, matrices: Tensor) -> dict[str, Tensor]:
    """The outputs that are averaged, rotated back to the original frame, with the rotations on the first axis."""
    fields = outputs._replace(flags=None, volumes=None)._asdict()  # type: ignore[arg-type]
    copies = len(matrices)
    samples = {name: x.unflatten(0, (copies, len(x) // copies)) for name, x in fields.items() if x is not None}
    samples["forces"] = samples["forces"] @ matrices
    for name in ("stress", "stresses"):
        samples[name] = to_voigt(matrices.mT[:, None] @ from_voigt(samples[name]) @ matrices[:, None])
    return samples


def _rotations(order: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy.integrate import lebedev_rule
    from scipy.spatial.transform import Rotation

    (x, y, z), weights = lebedev_rule(min(size for size in _LEBEDEV_ORDERS if size >= order))
    turns = np.arange(2 * order + 1) * 2 * np.pi / (2 * order + 1)
    angles = np.stack(np.broadcast_arrays(np.arctan2(y, x)[:, None], np.arccos(z)[:, None], turns), axis=-1)
    return Rotation.from_euler("ZYZ", angles.reshape(-1, 3)).as_matrix(), np.repeat(weights, len(turns))
