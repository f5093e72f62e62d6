"""Outputs that are linear in the pooled last-layer features: direct forces and stress, and LLPR's uncertainty.

Pooled features are (atoms, readouts, 2 d_head + 2); see `Ops.pool`. LLPR's are the same without the last two.
"""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.step import Job
from tripet.errors import MissingOutputError
from tripet.model.folding import energy_projection, last_layer
from tripet.ops.protocol import Projection


class Llpr:
    """The last-layer statistics of one target."""

    def __init__(self, checkpoint: Checkpoint, target: str) -> None:
        self._checkpoint, self._target = checkpoint, target
        self._key = "energy_uncertainty" if target == "energy" else f"mtt::aux::{target}_uncertainty"
        self.exists = f"multiplier_{self._key}" in checkpoint.llpr

    @cached_property
    def whitening(self) -> Tensor:
        """The uncertainty of a feature vector is the length of features @ whitening."""
        if not self.exists:
            raise MissingOutputError(f"{self._checkpoint.name} has no uncertainty for {self._target}")
        tensors = self._checkpoint.llpr
        factor = tensors.get(f"cholesky_{self._key}")
        factor = (_cholesky(tensors[f"covariance_{self._key}"]) if factor is None else factor).double()
        inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor), dtype=torch.float64), upper=False)
        return inverse.T * tensors[f"multiplier_{self._key}"].double()

    def deviations(self, components: int) -> Tensor:
        """(members, components, features): each ensemble member's last layer, less the members' mean."""
        tensors, target = self._checkpoint.llpr, self._target
        if (weight := tensors.get(f"llpr_ensemble_layers.{target}.weight")) is None:
            if f"{target}_ensemble_weights" not in tensors:
                raise MissingOutputError(f"{self._checkpoint.name} has no ensemble for {target}")
            weight = tensors[f"{target}_ensemble_weights"].T
        members = weight.detach().double().unflatten(0, (-1, components))
        return members - members.mean(0)

    def member_jobs(self) -> list[Job]:
        """For an energy: one job for each member, which gives that member's energy, forces and stress."""
        readouts = range(self._checkpoint.hypers.readouts)

        def shifted(kind: str, readout: int, shift: Tensor) -> Projection:
            projection = energy_projection(self._checkpoint, self._target, kind, readout)
            return Projection(projection.weight + shift, projection.bias)

        return [
            Job(projections=[(shifted("node", k, shifts[k, 0]), shifted("edge", k, shifts[k, 1])) for k in readouts])
            for shifts in self.deviations(1).reshape(-1, len(readouts), 2, self._checkpoint.hypers.d_head)
        ]


def features_job(head: str) -> Job:
    """Gives LLPR's feature vector of each atom."""
    return Job(gradients=False, pooled=(head,), finish=lambda table, pooled, elements: _llpr_features(pooled[head]))


def force_job(
    checkpoint: Checkpoint, targets: Mapping[str, str], direct: tuple[str, ...], uncertainty: bool, device: torch.device
) -> Job:
    """Gives the usual table, with `direct` heads in place of gradients, and the uncertainty as one more column."""
    for head in direct:
        if head not in targets:
            raise MissingOutputError(f"{checkpoint.name} has no direct {head} head for {targets['energy']}")
    layers = {head: [x.to(device) for x in _direct_layer(checkpoint, targets[head], head)] for head in direct}
    whitening = Llpr(checkpoint, targets["energy"]).whitening.to(device) if uncertainty else None

    def finish(table: Tensor, pooled: Mapping[str, Tensor], element_rows: Tensor) -> Tensor:
        for head, (weight, scales) in layers.items():
            columns = slice(1, 4) if head == "forces" else slice(4, 10)
            # The gradient's NaN is what marks two atoms at one point.
            table[:, columns] = 0 * table[:, columns] + pooled[head].flatten(1).double() @ weight * scales[element_rows]
        if whitening is None:
            return table
        return torch.cat([table, (_llpr_features(pooled["energy"]) @ whitening).norm(dim=1, keepdim=True)], dim=1)

    return Job(gradients=len(direct) < 2, pooled=(*direct, *["energy"] * uncertainty), finish=finish)


def to_voigt(tensors: Tensor) -> Tensor:
    """Symmetrise the nine components on the last axis, into six."""
    return (tensors[..., [0, 4, 8, 5, 2, 1]] + tensors[..., [0, 4, 8, 7, 6, 3]]) / 2


def _direct_layer(checkpoint: Checkpoint, target: str, head: str) -> tuple[Tensor, Tensor]:
    """The matrix from pooled features to the head's outputs, and each element's scale."""
    rows = []
    for readout in range(checkpoint.hypers.readouts):
        (node, node_bias), (edge, edge_bias) = (
            last_layer(checkpoint, target, kind, readout) for kind in ("node", "edge")
        )
        rows += [node.T, edge.T, node_bias[None], edge_bias[None]]
    weight = torch.cat(rows)
    return to_voigt(weight) if head == "stress" else weight, checkpoint.targets[target].scales[:, None]


def _llpr_features(pooled: Tensor) -> Tensor:
    return pooled[:, :, :-2].flatten(1).double()


def _cholesky(covariance: Tensor) -> Tensor:
    """As metatrain upgrades an old file: with the least ridge that works, and rounded to the stored dtype."""
    symmetric = (covariance.double() + covariance.double().T) / 2
    for exponent in range(-20, 17):
        factor, failed = torch.linalg.cholesky_ex(symmetric + 10.0**exponent * torch.eye(len(symmetric)).double())
        if not failed:
            return factor.to(covariance.dtype)
    raise MissingOutputError("the LLPR covariance cannot be factored, so there is no uncertainty")
