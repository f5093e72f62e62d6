"""The Ziegler-Biersack-Littmark repulsion between nuclei, switched off smoothly at the sum of covalent radii."""

import torch
from torch import Tensor

COULOMB = 14.399645478425668
SCREENING_LENGTH = 0.4685
SCREENING_WEIGHTS = (0.02817, 0.28022, 0.50986, 0.18175)
SCREENING_RATES = (0.20162, 0.4029, 0.94229, 3.1998)


def zbl_table(elements: tuple[int, ...], covalent_radii: Tensor) -> Tensor:
    """For each pair of elements: the range, charge product, inverse screening length, and 3 switching coefficients."""
    numbers = covalent_radii.new_tensor(elements)
    reach = covalent_radii[:, None] + covalent_radii
    charges = COULOMB * numbers[:, None] * numbers
    rate = (numbers[:, None] ** 0.23 + numbers**0.23) / SCREENING_LENGTH
    # V(c), c V'(c) and c² V''(c), from the screening function's moments.
    zeroth, first, second = (charges / reach * screening(rate * reach, moment) for moment in range(3))
    value, slope, curvature = zeroth, -zeroth - first, 2 * zeroth + 2 * first + second
    switching = slope / 2 - value - curvature / 12, curvature / 3 - slope, slope / 2 - curvature / 4
    return torch.stack([reach, charges, rate, *switching], dim=-1)


def screening(x: Tensor, moment: int = 0) -> Tensor:
    exponents = x[..., None] * x.new_tensor(SCREENING_RATES)
    return (x.new_tensor(SCREENING_WEIGHTS) * exponents**moment * torch.exp(-exponents)).sum(-1)
