import copy

import pytest
import torch
from fused import DEVICE
from oracle import checkpoint_path
from torch import func, nn
from torch.autograd import forward_ad

import tripet
from tripet.errors import InputError
from tripet.nn import Linear, convert, record_products
from tripet.numerics.precisions import PRECISIONS
from tripet.numerics.strategy import Arithmetic, tensor_rate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.SiLU(inplace=True), nn.Linear(128, 20, bias=False)).to(DEVICE)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((4, 32, 64), (64, 128)),
        ((2, 1, 3, 5), (4, 5, 6)),
        ((0, 5), (5, 3)),
        ((3, 0), (0, 2)),
    ],
)
def test_matmul_follows_torch_in_shape_value_and_gradient(left, right):
    a, b = (
        torch.randn(*shape[:-1], 2 * shape[-1], device=DEVICE)[..., ::2].requires_grad_() for shape in (left, right)
    )
    ours, theirs = tripet.matmul(a, b, "fp16x3"), (a.double() @ b.double()).float()
    torch.testing.assert_close(ours, theirs)
    seed = torch.randn_like(ours)
    torch.testing.assert_close(torch.autograd.grad(ours, (a, b), seed), torch.autograd.grad(theirs, (a, b), seed))


@pytest.mark.parametrize("precision", ["fp16x3", "tf32x3", "bf16x9"])
def test_first_and_second_derivatives_use_the_same_arithmetic(precision):
    def force_loss_gradients(model, x):
        x = x.clone().requires_grad_()
        (forces,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return [value.float() for value in torch.autograd.grad(forces.square().sum(), list(model.parameters()))]

    model, x = network(), torch.randn(40, 64, device=DEVICE)
    exact = force_loss_gradients(copy.deepcopy(model).double(), x.double())
    convert(model, precision)
    with record_products() as products:
        torch.testing.assert_close(force_loss_gradients(model, x), exact, atol=1e-6, rtol=1e-5)
    assert len(products) > 6 and {product.precision for product in products} == {precision}


def ensemble(model, x):
    members = {name: torch.stack([value, -2 * value]) for name, value in model.named_parameters()}
    return func.vmap(lambda member: func.functional_call(model, member, x))(members)


def of_parameters(model, x):
    """Second derivatives along a line through the input and every parameter, so that all have tangents."""

    def along(t):
        return func.functional_call(model, {name: value * t for name, value in model.named_parameters()}, x * t)

    t = x.new_ones(())
    return [outer(inner(along))(t) for outer in (func.jacfwd, func.jacrev) for inner in (func.jacfwd, func.jacrev)]


def dual_numbers(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "jvp": lambda model, x: func.jvp(model, (x,), (x.cos(),)),
    "jacfwd": lambda model, x: func.jacfwd(model)(x),
    "jacrev": lambda model, x: func.jacrev(model)(x),
    "hessian": lambda model, x: func.hessian(lambda x: model(x).sum())(x),
    "vmap": lambda model, x: func.vmap(model, in_dims=1)(x.T),
    "per-sample grad": lambda model, x: func.vmap(func.grad(lambda x: model(x).square().sum()))(x),
    "vectorised jacobian": lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
    "ensemble": ensemble,
    "of parameters": of_parameters,
    "dual numbers": dual_numbers,
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_function_transforms_match_float64(transform, device):
    model, x = network().to(device), torch.randn(2, 64, device=device)
    exact = transform(copy.deepcopy(model).double(), x.double())
    convert(model, "fp16x3")
    with record_products() as products:
        torch.testing.assert_close(transform(model, x), exact, atol=1e-5, rtol=1e-5, check_dtype=False)
    assert {product.precision for product in products} == {"fp16x3"}


@pytest.mark.parametrize("axes", [(0, None), (None, 3), (2, 1)])
def test_vmap_over_batched_operands(axes):
    a, b = (
        torch.randn(shape) if axis is None else torch.randn(7, *shape).movedim(0, axis)
        for shape, axis in zip([(2, 3, 5), (2, 5, 4)], axes, strict=True)
    )
    ours = func.vmap(lambda a, b: tripet.matmul(a, b, "fp16x3"), axes)(a, b)
    torch.testing.assert_close(ours, func.vmap(torch.matmul, axes)(a, b))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_under_autocast_a_layer_keeps_its_arithmetic(dtype, device):
    model, x = nn.Sequential(nn.Linear(4, 64), network()).to(device), torch.randn(40, 4, device=device)
    assert list(convert(model, "fp16x3").left) == ["0"]
    with torch.autocast(device, dtype):
        narrow = model[0](x)
        out = model[1](narrow)
    expected = model[1](narrow.float())
    assert narrow.dtype == dtype and torch.equal(out, expected)
    ours, theirs = (torch.autograd.grad(y.sum(), list(model.parameters()), retain_graph=True) for y in (out, expected))
    torch.testing.assert_close(ours, theirs)


def test_a_layer_that_is_not_split_is_torchs_own_unless_torch_would_round():
    layer, x = Linear(64, 64, device=DEVICE), torch.randn(64, 64, device=DEVICE)
    own = nn.functional.linear(x, layer.weight, layer.bias)
    assert layer(x).grad_fn.name() == own.grad_fn.name() and torch.equal(layer(x), own)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), own)
    with torch.autocast(DEVICE.type):
        torch.testing.assert_close(layer(x), own)
    torch.set_float32_matmul_precision("medium")
    try:
        assert layer(x).grad_fn.name() != own.grad_fn.name()
        torch.testing.assert_close([layer(x), compiled(x)], [own, own])
    finally:
        torch.set_float32_matmul_precision("highest")


def test_operands_that_share_a_shape_but_not_a_layout(monkeypatch):
    """Launches of one shape reuse a compiled kernel, which must suit each operand's strides and alignment."""
    if DEVICE.type == "cuda":
        monkeypatch.setattr("tripet.backends.kernels.products.standalone._LEAST_LAYER_WORK", 0)
    for width in (64, 48):
        storage = torch.randn(3 * 64 * 64, device=DEVICE)
        negated = torch.complex(storage, storage).conj().imag
        layouts = [
            storage[start:].as_strided((64, width), strides) for start in (0, 1) for strides in [(64, 1), (1, 64)]
        ]
        layouts += [storage.as_strided((64, width), (129, 2)), negated[: 64 * width].view(64, width)]
        for a in layouts:
            for b in layouts:
                torch.testing.assert_close(tripet.matmul(a, b.T, "fp16x3"), (a.double() @ b.double().T).float())


def test_changed_weights_are_always_seen():
    layer, x = Linear(64, 64, precision="fp16x3", device=DEVICE), torch.randn(64, 64, device=DEVICE)
    for edit in (lambda: layer.weight.data.mul_(2), lambda: layer.load_state_dict(nn.Linear(64, 64).state_dict())):
        layer(x)
        edit()
        torch.testing.assert_close(layer(x), nn.functional.linear(x, layer.weight, layer.bias))


def test_convert_keeps_the_state_and_reports_what_it_left():
    shared, thin = nn.Linear(16, 16), nn.Linear(4, 16)
    model = nn.ModuleDict(
        {
            "a": shared,
            "b": shared,
            "attention": nn.MultiheadAttention(4, 1),
            "thin": thin,
            "wide": nn.Linear(16, 16).double(),
        }
    )
    state = model.state_dict(keep_vars=True)
    report = convert(model, "bf16x9")
    assert report.converted == ["a"] and set(report.left) == {"attention.out_proj", "thin", "wide"}
    assert isinstance(model["b"], Linear) and model["b"].precision == "bf16x9"
    assert list(map(id, state.values())) == list(map(id, model.state_dict(keep_vars=True).values()))


@torch.no_grad()
def test_a_converted_encoder_uses_its_layers_in_inference():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), num_layers=1).eval()
    x, padding = torch.randn(2, 3, 16), torch.tensor([[False, False, True], [False, False, False]])
    before = encoder(x, src_key_padding_mask=padding)
    convert(encoder, "tf32x3")
    with record_products() as products:
        after = encoder(x, src_key_padding_mask=padding)
    assert [product.precision for product in products] == ["tf32x3"] * 2
    torch.testing.assert_close(after[~padding], before[~padding])


def test_under_torch_compile():
    model, x = network(), torch.randn(40, 64, device=DEVICE, requires_grad=True)
    convert(model, "tf32x3")
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
    inputs = [x, *model.parameters()]
    with record_products() as products:
        gradients = torch.autograd.grad(compiled(x).sum(), inputs)
    torch.testing.assert_close(gradients, torch.autograd.grad(model(x).sum(), inputs))
    assert [product.precision for product in products] == ["tf32x3"] * 6


def test_a_compiled_jvp_and_an_exported_gradient():
    model, x = network().requires_grad_(False), torch.randn(4, 64, device=DEVICE)
    tangent, jacobian = TRANSFORMS["jvp"](model, x), func.jacrev(model)(x)
    convert(model, "tf32x3")
    torch.testing.assert_close(torch.compile(TRANSFORMS["jvp"], backend="aot_eager")(model, x), tangent)
    exported = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(torch.autograd.functional.jacobian(exported, x), jacobian)


@pytest.mark.gpu
def test_in_a_cuda_graph():
    model, x, graph = network().requires_grad_(False), torch.randn(256, 64, device=DEVICE), torch.cuda.CUDAGraph()
    convert(model, "fp16x3")
    model(x)
    with torch.cuda.graph(graph):
        out = model(x)
    x.normal_()
    model[0].weight.mul_(3)
    graph.replay()
    assert torch.equal(out, model(x))


def test_bad_operands_are_named():
    for a, b, message in [
        (torch.ones(2, 3), torch.ones(2, 3), "cannot be multiplied"),
        (torch.ones(2, 2).half(), torch.ones(2, 2), "must be float32"),
    ]:
        with pytest.raises(InputError, match=message):
            tripet.matmul(a, b, "fp16x3")
    with pytest.raises(InputError, match="unknown precision"):
        Linear(2, 2, precision="fp4")


def test_performant_splits_only_where_it_pays():
    def choice(name, capability, *shape, card="NVIDIA"):
        return Arithmetic(PRECISIONS[name], "performant", tensor_rate(capability, card)).for_product(*shape).name

    assert choice("bf16x9", 90, 256, 1024) == "bf16x9" and choice("bf16x9", 89, 256, 1024) == "fp32"
    assert choice("fp16x3", 90, 256, 1024, 400_000) == "fp16x3" and choice("fp16x3", 90, 256, 1024, 100) == "fp32"
    assert choice("fp16x3", 90, 256, 1) == "fp32"
    for card, alone in [("NVIDIA L40S", "fp16x3"), ("NVIDIA GeForce RTX 4090", "fp32")]:
        assert choice("fp16x3", 89, 256, 1024, 400_000, card=card) == alone
        assert choice("fp16x3", 89, 256, 1024, card=card) == "fp16x3"
    for strategy, expected in [(None, "tf32x3"), ("performant", "fp32")]:
        products = tripet.load(checkpoint_path("solver"), device="cpu", precision="tf32x3", strategy=strategy).products
        assert len(products) > 10 and {product.precision for product in products} == {expected}
