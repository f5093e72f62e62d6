import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from gate import assert_gate, workload
from oracle import DATA, FULL_SET, read_cases, structure
from widening import wide_demo

from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.engine.potential import open_checkpoint

pytestmark = pytest.mark.gpu

SCHEMES = ("fp16x3", "tf32x3", "bf16x9", "tf32")
VARIANT_FILES = [
    file
    for file in sorted(((FULL_SET or DATA) / "expected").glob("*.json"))
    if not file.stem.startswith(("pet-", "llpr-"))
]


@pytest.mark.parametrize("name", ["water192", "cantor539", "co_pt111"])
def test_demo_model(name):
    errors = assert_gate(f"demo, {name}", "demo", workload(name), (*SCHEMES, "fp32"))
    if name == "water192":
        assert errors["fp16x3"]["force_rms"] <= 3e-6


# Tiles follow a batch's atoms, so these take those of S-192, S-17280 and L-192, whose atoms have twice the edges.
# Many cells give the stress enough values to pool, where one large cell would give six.
@pytest.mark.parametrize(("shape", "batch_atoms"), [("s", 192), ("s", 17280), ("l", 384)])
def test_widened_demo_model(shape, batch_atoms):
    label = f"demo at {shape.upper()} width, {batch_atoms:,} atoms at a time"
    frames = workload("water192", max(16, batch_atoms // 192))
    assert_gate(label, wide_demo(shape), frames, reference="demo", batch_atoms=batch_atoms)


@pytest.mark.parametrize("file", VARIANT_FILES, ids=lambda file: file.stem)
def test_fixture_variants(file):
    path, cases = read_cases(file)
    assert_gate(f"test checkpoints, the worst: {file.stem}", path, [atoms for atoms, _ in cases[None]], SCHEMES)


@pytest.mark.parametrize("shape", SHAPES)
def test_published_shapes(shape):
    frames = [*map(structure, ["alloy_32", "water_24", "chno_periodic", "molecule"]), *workload("co_pt111", 1)]
    assert_gate(f"seeded XS to XL, the worst: {shape}", seeded_checkpoint(SHAPES[shape]), frames)


@pytest.mark.parametrize("factor", [2.0**20, 2.0**-20])
def test_weights_scaled_against_each_other(factor):
    checkpoint = open_checkpoint("demo")
    weights = {name: weight.clone() for name, weight in checkpoint.weights.items()}
    with torch.no_grad():
        for name, weight in weights.items():
            if "input_linear" in name:
                query, key, value = weight.chunk(3)
                query *= factor
                key /= factor
                value *= factor
            elif "w_in" in name:
                weight.chunk(2)[0].mul_(factor)
            elif name.endswith(("output_linear.weight", "w_out.weight")):
                weight /= factor
    errors = assert_gate(
        f"demo, weights scaled by 2^±20: {factor:g}", replace(checkpoint, weights=weights), workload("water192")
    )
    assert errors["fp16x3"]["force_rms"] <= 3e-6


def test_in_parts():
    assert_gate("demo, in parts", "demo", [workload("water192", 1)[0].repeat(2)], memory_budget=0.25)


def test_with_the_portable_kernel_and_amperes_instructions():
    """The nearest thing to another card. Triton reads the variable when it compiles, so it takes a new process."""
    script = """
from gate import assert_gate, workload
from widening import wide_demo
from tripet.backends.kernels import backend
from tripet.backends.kernels.launch import Card
from tripet.backends.kernels.products.portable import portable_product

backend.probed_card = Card.of
assert_gate("demo, portable kernel with Ampere's instructions", "demo", workload("water192"), ("fp16x3", "tf32x3"))
assert_gate("demo at S width, likewise", wide_demo("s"), workload("water192"), reference="demo")
assembly = "".join(kernel.asm["ptx"] for kernel in portable_product.device_caches[0][0].values())
assert "mma.sync" in assembly and "wgmma" not in assembly
"""
    environment = os.environ | {"DISABLE_MMA_V3": "1"}
    outcome = subprocess.run([sys.executable, "-c", script], cwd=DATA.parent, env=environment, capture_output=True)
    assert outcome.returncode == 0, outcome.stderr.decode()[-3000:]
