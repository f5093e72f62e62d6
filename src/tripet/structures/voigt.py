"""Symmetric 3 x 3 tensors as six components, in ASE's order. Neither way needs an index from the host."""

import torch
from torch import Tensor

VOIGT_ROWS, VOIGT_COLUMNS = [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]


def to_voigt(matrices: Tensor) -> Tensor:
    """The Voigt components of each matrix's symmetric part."""
    symmetric = (matrices + matrices.mT) / 2
    return torch.stack([symmetric[..., i, j] for i, j in zip(VOIGT_ROWS, VOIGT_COLUMNS, strict=True)], dim=-1)


def from_voigt(components: Tensor) -> Tensor:
    xx, yy, zz, yz, xz, xy = components.unbind(-1)
    return torch.stack([xx, xy, xz, xy, yy, yz, xz, yz, zz], dim=-1).unflatten(-1, (3, 3))
