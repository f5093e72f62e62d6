from unittest.mock import patch

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from strategies import seeds

from tripet.backends.cpu.affine import _LARGEST_UNPACKED, CpuAffine
from tripet.numerics.precisions import PRECISIONS

widths = st.integers(1, 70)


@given(seeds, st.integers(0, 700), widths, widths, st.booleans(), st.booleans())
@example(0, 0, 3, 5, True, True)
@example(0, 1, 1, 1, False, True)
def test_values_and_gradients_for_any_shape_and_stride(seed, rows, inputs, outputs, has_bias, packs):
    random = torch.Generator().manual_seed(seed)
    x, weight, bias, gradient = (
        torch.randn(shape, generator=random) for shape in ((inputs, rows), (outputs, inputs), outputs, (outputs, rows))
    )
    x, gradient = x.T, gradient.T
    with patch.dict(_LARGEST_UNPACKED, {torch.backends.cpu.get_cpu_capability(): 0 if packs else weight.numel()}):
        affine = CpuAffine(weight, bias if has_bias else None, PRECISIONS["fp32"])
    exact = x.double() @ weight.double().T + has_bias * bias
    torch.testing.assert_close(affine(x).double(), exact, atol=2e-5, rtol=0)
    torch.testing.assert_close(
        affine.backward(gradient).double(), gradient.double() @ weight.double(), atol=2e-5, rtol=0
    )
