"""Each fused operation alone against its plain twin in float64, forward and backward, with every tile in turn."""

import sys
from dataclasses import replace

import pytest
import torch
from ase.build import bulk
from fused import DEVICE
from oracle import structure

from tripet.backends.plain.backend import PlainBackend
from tripet.checkpoint.seeded import SHAPES
from tripet.numerics.precisions import PRECISIONS
from tripet.ops.weights import AffineNorm, Attention, Embedding, Head, Linear, Mlp, Norm, Projection, WeightBuffers
from tripet.structures.checks import Checker
from tripet.structures.output_buffer import COLUMNS
from tripet.structures.packing import pack

pytestmark = pytest.mark.kernels

ON_GPU = DEVICE.type == "cuda"
WIDTH = 256 if ON_GPU else 128
"""The widest tile must divide it."""

# On a GPU the rows fill several tiles and part of one. Atoms have from no edges to more than an attention tile's.
FRAMES = [structure("water_24" if ON_GPU else "dimer"), bulk("Cu"), structure("isolated_atom")]
HYPERS = replace(SHAPES["xs"], d_pet=WIDTH, d_node=WIDTH, num_heads=2, cutoff=4.6, num_neighbors_adaptive=None)
RMS, LAYER = Norm(False, 1e-7), Norm(True, 1e-5)


class Bench:
    """One backend's ops on `FRAMES`. Both backends draw the same inputs, weights and gradients."""

    def __init__(self, backend, precision):
        self._backend, self._precision, self._random = backend, precision, torch.Generator().manual_seed(0)
        system = pack(FRAMES, DEVICE)
        self.atoms, neighbors = len(system.positions), backend.neighbor_list(HYPERS.cutoff, len(system.positions), 3)
        pairs = neighbors.pairs(system)
        self._edge_count, self._inputs = pairs.count_edges(), []
        self._edge_set = pairs.edges(self._edge_count)
        self.ops = self._edge_set.ops()
        paired = getattr(self._edge_set, "_paired", None)
        self._edge_rows, self._row_edges = (paired.edge_rows, paired.row_edges) if paired else (slice(None),) * 2
        assert self._edge_count != self.atoms

    def by_row(self, values):
        return values[self._row_edges] if len(values) == self._edge_count else values

    def by_edge(self, values):
        return values[self._edge_rows] if len(values) == self._edge_count else values

    def values(self, *shape):
        return torch.randn(*shape, generator=self._random, dtype=torch.float64).to(DEVICE)

    def stored(self, *shape):
        return self._backend.store(self.values(*shape))

    def rows(self, of_edges=True, width=WIDTH, size=1.0, mean=0.0):
        rows = self.ops.input(
            self.by_row(size * self.stored(self._edge_count if of_edges else self.atoms, width) + mean), of_edges
        )
        self._inputs.append(rows if torch.is_tensor(rows) else rows._replace(width=width))
        return self._inputs[-1]

    def layer(self, inputs=WIDTH, outputs=WIDTH, **kind):
        bias = self.values(102, outputs) if "geometry" in kind else self.values(outputs)
        return self.prepared(Linear("", self.values(outputs, inputs) / max(inputs, 1) ** 0.5, bias, **kind))

    def mlp(self, inputs=WIDTH, hidden=WIDTH, outputs=WIDTH, activation="silu", **kind):
        first = self.layer(inputs, hidden * (1 + (activation == "gated")), activation=activation, **kind)
        return Mlp(first, self.layer(hidden, outputs))

    def prepared(self, linear):
        return self._backend.prepare(linear, self._precision, WeightBuffers(DEVICE))

    def run(self, operation):
        """What it gives, the gradients of its inputs, and what reaches the atoms' energies and forces."""
        outputs = operation(self)
        tensors = [rows if torch.is_tensor(rows) else self.ops.output(rows) for rows in outputs]
        seeds = [(rows, self.by_row(self.stored(*values.shape))) for rows, values in zip(outputs, tensors, strict=True)]
        seeds = [seed for seed in seeds if getattr(seed[0], "source", None) == [] or getattr(seed[0], "grad_fn", None)]
        tensors += self.ops.backward(seeds, self._inputs)
        per_atom = torch.zeros(self.atoms, COLUMNS, dtype=torch.float64, device=DEVICE)
        self._edge_set.add_to(per_atom)
        return [self.by_edge(values).detach().double() for values in (*tensors, per_atom) if values is not None]


@pytest.fixture(autouse=True)
def tiles_chosen_afresh():
    from tripet.backends.kernels.products.multiply import _tiling

    _tiling.cache_clear()
    yield
    _tiling.cache_clear()


def assert_twins(operation, precision="fp16x3", gradients=True):
    from tripet.backends.kernels.backend import FusedBackend

    results, checker = [], Checker(tuple(range(1, 103)), HYPERS)
    for backend_type, name in ((FusedBackend, precision), (PlainBackend, "fp64")):
        backend = backend_type(checker, HYPERS, PRECISIONS[name], DEVICE)
        if backend_type is FusedBackend:
            # A test's inputs are all made on one stream.
            backend._model = replace(backend._model, node_stream=None)
        with backend.running(), torch.enable_grad():
            bench = Bench(backend, PRECISIONS[name])
            if not gradients:
                with torch.no_grad():
                    bench.ops = bench._edge_set.ops()
                    outputs = operation(bench)
                results.append([bench.by_edge(bench.ops.output(rows)).double() for rows in outputs])
            else:
                results.append(bench.run(operation))
    assert any(values.any() for values in results[1])
    for fused, plain in zip(*results, strict=True):
        fused = fused[:, : plain.shape[1]]  # Without its padding.
        torch.testing.assert_close(fused, plain, rtol=0, atol=4e-6 * plain.abs().max().item())


def residuals(b):
    return [b.ops.linear(b.rows(), b.layer(), (b.rows(), b.rows())), b.ops.linear(b.rows(of_edges=False), b.layer())]


def silu(b):
    return [b.ops.mlp(b.rows(), b.mlp())]


def gated_after_rms_norm(b):
    x = b.rows()
    return [b.ops.mlp(x, b.mlp(norm=RMS, activation="gated"), [x])]


def edge_inputs(b):
    return [b.ops.mlp(x, b.mlp(width, geometry=b.values(WIDTH, 4))) for x, width in ((None, 0), (b.rows(), WIDTH))]


def edge_pairs(b, in_part=False):
    weights = b.mlp(2 * WIDTH, 2 * WIDTH, input_sections=2)
    return [b.ops.combine(b.rows(), b.rows(mean=1.0), b.rows() if in_part else None, weights)]


def edge_pairs_of_a_part(b):
    return edge_pairs(b, in_part=True)


def norms(b):
    affine = [b.ops.normalize(b.rows(), AffineNorm(norm, b.stored(WIDTH), b.stored(WIDTH))) for norm in (RMS, LAYER)]
    return [*affine, b.ops.mlp(b.rows(mean=1.0), b.mlp(norm=LAYER))]


def embeddings(b):
    of_nodes, of_edges = (Embedding(b.stored(102, WIDTH), key, WIDTH) for key in ("element", "neighbor_element"))
    return [b.ops.look_up(of_nodes, add=b.rows(of_edges=False)), b.ops.look_up(of_edges)]


def averages(b):
    return [b.ops.average_with_reverse(b.rows(), b.rows(), None)]


def head(b, by_atom=(), bypass=None):
    projections = tuple(Projection(b.stored(*by_atom, WIDTH), b.values(*by_atom or [1])) for _ in range(2))
    return Head((b.layer(activation="silu"),), (b.layer(activation="silu"),), bypass, projections)


def read_out(b):
    b.ops.read_out(b.rows(of_edges=False), b.rows(), None, [(head(b), None)])
    return []


def two_heads_with_a_seed_for_each_atom(b):
    heads = [(head(b, (b.atoms,), b.layer()), None) for _ in range(2)]
    b.ops.read_out(b.rows(of_edges=False), b.rows(), b.layer(WIDTH, 2 * WIDTH, norm=RMS, activation="gated"), heads)
    return []


def silu_after_a_residual(b):
    shared = b.layer(activation="silu")
    b.ops.read_out(b.rows(of_edges=False), b.rows(), shared, [(head(b, bypass=b.layer()), None)])
    return []


def pool(b):
    out = b.stored(b.atoms, 3 * WIDTH)[:, : 2 * WIDTH + 2]
    b.ops.read_out(b.rows(of_edges=False), b.rows(), None, [(Head((), ()), out), (head(b), None)])
    return [out]


def attention(heads, norm=RMS):
    size = (WIDTH // heads) ** -0.25  # Logits of about 1, as the folded scale makes them.

    def operation(b):
        bias = torch.nn.functional.pad(b.values(WIDTH), (0, 2 * WIDTH))
        qkv = b.prepared(Linear("", size * b.values(3 * WIDTH, WIDTH) / WIDTH**0.5, size * bias, norm))
        nodes = b.rows(of_edges=False)
        return b.ops.attention(nodes, b.rows(), Attention(qkv, b.layer(), b.layer(), heads), [nodes])

    return operation


def attention_without_a_norm(b):
    return attention(HYPERS.num_heads, None)(b)


PRODUCTS = [residuals, silu, silu_after_a_residual, gated_after_rms_norm, edge_inputs, edge_pairs]
HOPPER_TILES = [(1, 64, 1, 3), (1, 128, 1, 2), (2, 128, 1, 2), (2, 128, 2, 2)]
PORTABLE_TILES = [(64, 64, 4, 3), (64, 128, 4, 2)]


OTHERS = [edge_pairs_of_a_part, norms, embeddings, averages, read_out, two_heads_with_a_seed_for_each_atom, pool]


@pytest.mark.parametrize("operation", [*OTHERS, attention_without_a_norm])
def test_other_operations(operation):
    assert_twins(operation)


@pytest.mark.parametrize("width", [24, 96, WIDTH])
@pytest.mark.parametrize("layout", ["rows", "pairs", "pairs of a part"])
def test_a_layer_norm_keeps_its_accuracy_under_a_large_mean(layout, width):
    def operation(b):
        def rows():
            # FP32 holds these values, and their sums, exactly.
            values = (256 * b.values(b._edge_count, width)).round() / 256 + 4096
            made = b.ops.input(b.by_row(b._backend.store(values)), True)
            return made if torch.is_tensor(made) else made._replace(width=width)

        if layout == "rows":
            return [b.ops.mlp(rows(), b.mlp(width, norm=LAYER))]
        # The output layer is as large as the residuals, which would otherwise hide any error.
        output = b.prepared(Linear("", 1024 * b.values(width, WIDTH), b.values(width)))
        weights = replace(b.mlp(2 * width, input_sections=2), output=output)
        return [b.ops.combine(rows(), rows(), None if layout == "pairs" else rows(), weights)]

    assert_twins(operation, gradients=False)


@pytest.mark.parametrize("operation", [silu, gated_after_rms_norm, edge_pairs])
def test_without_a_gradient(operation):
    assert_twins(operation, gradients=False)


@pytest.mark.parametrize("tile", PORTABLE_TILES, ids=str)
@pytest.mark.parametrize("operation", PRODUCTS)
def test_portable_products(operation, tile, monkeypatch):
    from tripet.backends.kernels import backend
    from tripet.backends.kernels.launch import Card
    from tripet.backends.kernels.products import tiles

    monkeypatch.setattr(backend, "probed_card", Card.of)
    monkeypatch.setattr(tiles, "portable_tile", lambda *_: tiles.PortableTile(*tile))
    assert_twins(operation)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", HOPPER_TILES, ids=str)
@pytest.mark.parametrize("operation", PRODUCTS)
def test_hopper_products(operation, tile, monkeypatch):
    from tripet.backends.kernels.products import multiply, tiles

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    assert multiply.probed_card(DEVICE).runs_gluon

    def forced(rows, width, depth, form, precision, card):
        workers, piece, pieces, x_stages = tile
        if form.paired:
            piece, pieces, x_stages = 64 if workers == 1 else piece, 1, 2
        return tiles.fitted_tile(workers, piece, pieces, x_stages, form, precision, card)

    monkeypatch.setattr(tiles, "hopper_tile", forced)
    assert_twins(operation)


@pytest.mark.parametrize(
    ("head_width", "expected_tokens", "precision"),
    [
        (32, 13, "fp16x3"),
        (32, 25, "fp16x3"),
        (32, 34, "fp16x3"),
        (64, 49, "fp16x3"),
        (128, 61, "fp16x3"),
        (64, 25, "tf32x3"),
    ],
)
def test_attention(head_width, expected_tokens, precision, monkeypatch):
    from tripet.backends.kernels.network import tiles

    choose = tiles.attention_tiles
    monkeypatch.setattr(tiles, "attention_tiles", lambda lanes, _, *rest: choose(lanes, expected_tokens, *rest))
    monkeypatch.setitem(globals(), "HYPERS", replace(HYPERS, num_heads=WIDTH // head_width))
    assert_twins(attention(WIDTH // head_width), precision)


def test_without_gluon_hopper_takes_the_portable_kernel(monkeypatch):
    from tripet.backends.kernels import backend
    from tripet.backends.kernels.launch import Card
    from tripet.backends.kernels.products import multiply

    card = replace(Card.of(DEVICE), capability=90)
    with monkeypatch.context() as patch:
        patch.setattr(Card, "of", lambda device: card)
        patch.setitem(sys.modules, "tripet.backends.kernels.products.hopper", None)
        patch.setattr(multiply, "_hopper", multiply._hopper.__wrapped__)
        patch.setattr(multiply, "_measured_loss", multiply._measured_loss.__wrapped__)
        probed = multiply.probed_card.__wrapped__(DEVICE)
    assert not probed.runs_gluon
    monkeypatch.setattr(backend, "probed_card", lambda device: replace(probed, capability=Card.of(device).capability))
    assert_twins(silu)
