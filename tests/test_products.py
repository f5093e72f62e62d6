"""Splits and products: emulated in torch, and through the kernels."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from fused import DEVICE
from gate import pooled_errors
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import seeds

import tripet
from tripet.files.reading.structures import read_structure
from tripet.numerics.precisions import PRECISIONS
from tripet.numerics.splitting import split

SCHEMES = ["fp16x3", "tf32x3", "bf16x9", "tf32"]
SPLIT_ERROR = {"fp16x3": 2**-22, "tf32x3": 2**-22, "bf16x9": 0, "tf32": 2**-11}
LARGEST = float(np.finfo(np.float32).max)


def emulated(a, b, name):
    return tripet.matmul(a, b, name)


def through_kernels(a, b, name):
    """Shapes that suit a layer's kernel take it, however small they are."""
    from tripet.backends.kernels.products import multiply, standalone

    with patch.object(standalone, "_LEAST_LAYER_WORK", 0):
        operands = a.to(DEVICE), b.to(DEVICE).T, None
        return standalone.standalone_product(multiply.probed_card(DEVICE), *operands, PRECISIONS[name]).cpu()


routes = pytest.mark.parametrize("route", [emulated, pytest.param(through_kernels, marks=pytest.mark.kernels)])
schemes = pytest.mark.parametrize("name", SCHEMES)
shapes = st.tuples(st.integers(1, 70), st.sampled_from([1, 5, 64, 100, 128]), st.sampled_from([1, 7, 64]))


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@schemes
@settings(max_examples=200)
@given(st.lists(st.floats(-(2.0**127), 2.0**127, width=32), min_size=1, max_size=70))
def test_parts_add_up_within_the_stated_bound(name, values):
    x = torch.tensor([values])
    error = (sum(part.double() for part in split(x, PRECISIONS[name])) - x.double()).abs()
    floor = {"fp16x3": 2**-39 * x.abs().max().item(), "tf32x3": 2**-148, "bf16x9": 0, "tf32": 2**-137}[name]
    assert (error <= SPLIT_ERROR[name] * x.double().abs() + floor).all()


@routes
@schemes
@settings(max_examples=12)
@given(shapes, st.integers(-140, 120), st.integers(-100, 100), seeds, st.booleans())
def test_products_over_the_whole_exponent_range(route, name, shape, exponent, result_exponent, seed, transposed):
    rows, depth, width = shape
    # One part has no room below the normal numbers, and the interpreter mishandles subnormal BF16.
    lowest = -100 if name == "tf32" or (name, route, DEVICE.type) == ("bf16x9", through_kernels, "cpu") else -140
    exponent = max(exponent, lowest)
    other = int(np.clip(result_exponent - exponent, -100, 120))
    a, b = (normal(seed, rows, depth).double() * 2.0**exponent).float(), normal(seed + 1, depth, width) * 2.0**other
    a[torch.rand(a.shape, generator=torch.Generator().manual_seed(seed)) < 0.2] = 0
    if transposed:
        a, b = a.T.contiguous().T, b.T.contiguous().T
    error = (route(a, b, name).double() - a.double() @ b.double()).abs()
    sizes = (a.double().abs() + (name == "tf32x3") * 2.0**-126) @ b.double().abs()
    assert (error <= (3 * SPLIT_ERROR[name] + 2**-21) * sizes + depth * 2.0**-148).all()


@routes
@schemes
@settings(max_examples=10)
@given(shapes, st.lists(st.sampled_from([np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-42]), min_size=1, max_size=4), seeds)
def test_special_values_land_where_fp32_puts_them(route, name, shape, specials, seed):
    rows, depth, width = shape
    a, b, random = normal(seed, rows, depth), normal(seed + 1, depth, width), np.random.default_rng(seed)
    for value in specials:
        operand = (a, b)[random.integers(2)].view(-1)
        operand[random.integers(len(operand))] = value
    torch.testing.assert_close(route(a, b, name), a @ b, equal_nan=True, atol=0.05 if name == "tf32" else 1e-4, rtol=0)


@routes
@schemes
def test_the_largest_number_and_the_gpus_own_nan(route, name):
    nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    a, b = torch.tensor([[LARGEST], [-LARGEST], [nan]]), torch.tensor([[0.5, 0.0, 2.0]])
    torch.testing.assert_close(route(a, b, name), a @ b, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [5000, 40_000])
def test_a_large_layer_repairs_its_special_values_at_every_call(rows):
    a, weight, bias = (normal(seed, *shape).cuda() for seed, shape in enumerate([(rows, 256), (512, 256), (512,)]))
    a[77, 3], a[-1, -1], weight[300, 5], a[1000] = np.inf, np.nan, -np.inf, a[1000] * 1e36
    layer = tripet.nn.Linear(256, 512, precision="fp16x3", device="cuda")
    layer.load_state_dict({"weight": weight, "bias": bias})
    exact, size = (a.double() @ weight.double().T + bias).float(), a.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    for _ in range(2):
        torch.testing.assert_close(layer(a) / size, exact / size, equal_nan=True, atol=1e-4, rtol=0)


@routes
def test_a_long_sum(route):
    a, b = normal(0, 5000, 3).T, normal(1, 5000, 2)
    assert ((route(a, b, "fp16x3") - a.double() @ b.double()).abs() <= 2**-22 * (a.abs() @ b.abs())).all()


def test_emulated_schemes_keep_the_demo_models_forces():
    water = [read_structure("water192")]
    exact = tripet.load("demo", precision="fp64", device="cpu").evaluate(water)
    errors = {
        name: pooled_errors(tripet.load("demo", precision=name, device="cpu").evaluate(water), exact)["force_rms"]
        for name in SCHEMES
    }
    assert max(errors["fp16x3"], errors["tf32x3"], errors["bf16x9"]) < 5e-6 and errors["tf32"] > 1e-4
    if DEVICE.type == "cuda":
        real = pooled_errors(tripet.load("demo", precision="tf32").evaluate(water), exact)["force_rms"]
        assert 1 / 3 < errors["tf32"] / real < 3
