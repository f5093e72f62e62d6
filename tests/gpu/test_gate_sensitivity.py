"""The gate's trained models must catch FP16x3 that leaves a whole product's sum to the Tensor Core, which truncates."""

from functools import partial

import pytest
import torch
from gate import broken_limits, exact_and_baseline, pooled_errors, workload
from torch.nn.functional import pad
from widening import wide_demo

import tripet
from tripet.engine.potential import open_checkpoint
from tripet.numerics.precisions import K_BLOCK, PRECISIONS
from tripet.numerics.splitting import fp16_unit, stored_parts

pytestmark = pytest.mark.gpu

FP16X3 = PRECISIONS["fp16x3"]


def laid_out(x, side):
    """FP16 rows that hold, for each block of terms, one operand's side of its three products; and the rows' units."""
    units = fp16_unit(x.abs().amax(1, keepdim=True))
    parts = stored_parts(pad(x / units, (0, -x.shape[1] % K_BLOCK)), FP16X3)
    blocks = [parts[term[side]].unflatten(1, (-1, K_BLOCK)) for term in FP16X3.terms]
    return torch.cat(blocks, dim=2).flatten(1), units


class SplitAffine(torch.autograd.Function):
    """x @ weight.T + bias. With `inside`, one FP16 product covers the whole depth; otherwise one covers each block."""

    @staticmethod
    def forward(ctx, inside, weight, bias, x):
        ctx.inside, ctx.weight = inside, weight
        (left, row_units), (right, column_units) = laid_out(x, 0), laid_out(weight, 1)
        depth = left.shape[1] if inside else len(FP16X3.terms) * K_BLOCK
        pieces = zip(left.split(depth, dim=1), right.split(depth, dim=1), strict=True)
        total = sum(torch.mm(a.contiguous(), b.contiguous().T, out_dtype=torch.float32) for a, b in pieces)
        return total * row_units * column_units.T + (0 if bias is None else bias)

    @staticmethod
    def backward(ctx, gradient):
        return None, None, None, SplitAffine.apply(ctx.inside, ctx.weight.T, None, gradient)


@pytest.mark.parametrize("shape", ["xs", "s", "l"])
def test_summing_inside_the_tensor_core_fails_the_gate(shape, monkeypatch):
    checkpoint = open_checkpoint("demo") if shape == "xs" else wide_demo(shape)
    frames = workload("water192", 4)
    exact, baseline = exact_and_baseline(checkpoint, frames, reference="demo")

    def errors_of(inside):
        def make_affine(weight, bias, precision):
            return partial(SplitAffine.apply, inside, weight, bias)

        monkeypatch.setattr("tripet.backends.plain.backend.make_affine", make_affine)
        return pooled_errors(tripet.load(checkpoint, precision="fp32", fused=False).evaluate(frames), exact)

    inside, outside = errors_of(True), errors_of(False)
    print(f"plain fp32 {baseline}\nsummed inside {inside}\nblocks added outside {outside}")
    assert "force_rms" in broken_limits(inside, baseline)
    # The same parts do far better in blocks, so it is the sum that loses, not the splitting.
    assert outside["force_rms"] < inside["force_rms"] / 1.5
