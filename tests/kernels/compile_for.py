"""Compile the kernels for a card that need not be here, and print each one's shared memory: compile_for.py 90

With --brief, it compiles the default precision's products and widest attention, and one variant of every other kernel.
"""

import gc
import json
import sys
from dataclasses import replace
from importlib.util import find_spec

import torch
import triton
from ase.build import bulk
from triton.backends.compiler import GPUTarget

from tripet.backends.kernels import backend
from tripet.backends.kernels.launch import Card, rehearsal
from tripet.backends.kernels.network import attention
from tripet.backends.kernels.network.rows import RowSet
from tripet.backends.kernels.network.weight_gradient import Inputs, weight_gradient
from tripet.backends.kernels.products.epilogue import Form
from tripet.backends.kernels.products.standalone import standalone_product
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.engine.core import Core
from tripet.engine.heads import Request
from tripet.engine.staging import Staging
from tripet.numerics.precisions import PRECISIONS
from tripet.numerics.strategy import Arithmetic
from tripet.ops.dispersion import DEFAULT_REACH, Dispersion
from tripet.structures.packing import pack

CAPABILITY, CPU = int(sys.argv[1]), torch.device("cpu")
CARD = Card(CPU, CAPABILITY, multiprocessors=132, runs_gluon=CAPABILITY == 90)


class AbsentCard:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def whole_step(request, **changes):
    hypers = replace(SHAPES["xs"], **changes)
    checkpoint = replace(seeded_checkpoint(hypers), covalent_radii=torch.ones(102).double() if hypers.zbl else None)
    core = Core(checkpoint, {"energy": "energy"}, Arithmetic(PRECISIONS["fp16x3"], "eager", 1.0), True, CPU)
    if hypers.zbl and find_spec("tad_dftd3"):
        core.add_dispersion(Dispersion.of("pbe", DEFAULT_REACH, checkpoint.elements, CPU))
    system = pack([bulk("Cu").repeat(11)], CPU)
    with core.backend.running():
        staging, buffer = Staging(len(system.numbers), 1, CPU), core.new_output_buffer(system, request)
        staging.gather()
        core.compute(core.neighbor_list(system).pairs(system), 16, request, buffer)
        staging.publish(buffer)


def attention_passes(head_width, precision, edges):
    floats, layout = torch.empty(4), attention.Layout(8, head_width, PRECISIONS[precision], edges, CAPABILITY == 90)
    rows = attention.TokenRows(floats, floats)
    arrays = attention.Arrays(rows, rows, rows, floats, floats.int(), floats.int(), floats.int())
    attention.attend(arrays, None, layout)
    attention.attend(arrays, attention.Gradients(rows, rows, floats, floats, rows), layout)


def largest_tiles(precision):
    attention_passes(80, precision, 60)
    # Every tile that the rules can choose, and the kernel for strided operands.
    for rows, width in [(16384, 576), (11520, 512), (400_000, 128), (400_000, 512), (128, 500)]:
        x, weight = torch.empty(rows, 256), torch.empty(width, 256)
        standalone_product(CARD, x, weight, weight[:, 0], PRECISIONS[precision])
    rows = RowSet(8192, x[0].int(), None, expected_rows=8192)
    weight_gradient(rows, x, Inputs(x, x), 256, Form(norm="layer", paired=True), PRECISIONS[precision])
    if precision == "fp16x3":
        weight_gradient(rows, x, Inputs(keys=rows.live_rows, geometry=x), 106, Form(), PRECISIONS[precision])


def skip_further_variants(*compiled):
    seen, run = set(compiled), triton.JITFunction.run

    def run_once(kernel, *arguments, **options):
        if kernel.__name__ not in seen:
            seen.add(kernel.__name__)
            return run(kernel, *arguments, **options)

    triton.JITFunction.run = run_once


def main():
    triton.runtime.driver.set_active(AbsentCard())
    Card.of = backend.probed_card = lambda device: CARD
    with rehearsal():
        largest_tiles("fp16x3")
        if "--brief" in sys.argv:
            skip_further_variants("attention", "portable_product")
        else:
            for precision in ["tf32x3", "bf16x9", "tf32", "fp32"]:
                largest_tiles(precision)
            for head_width, edges in [(32, 24), (32, 33), (48, 36)]:
                attention_passes(head_width, "fp16x3", edges)
        whole_step(Request(whitening=torch.eye(256).double()))
        legacy = {"normalization": "LayerNorm", "transformer_type": "PostLN", "featurizer_type": "residual"}
        whole_step(Request(), **legacy, adaptive_cutoff_method="grid", cutoff_function="Cosine", zbl=True)
    functions = [function for function in gc.get_objects() if issubclass(type(function), triton.JITFunction)]
    kernels = [
        kernel for function in functions for cache in function.device_caches.values() for kernel in cache[0].values()
    ]
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))


main()
