import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernels

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
LIKE_ADA = (80, 86, 120)
"""Triton lays out shared memory for these as for 89, which has the least, so only 89 takes every variant."""


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_kernels_compile_within_shared_memory(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    command += ["--brief"] if capability in LIKE_ADA else []
    outcome = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr[-3000:]
    kernels = json.loads(outcome.stdout)
    assert {"attention", "portable_product", "find_radii", "sum_near_pairs", "search_bins"} <= dict(kernels).keys()
    assert "sum_outer_products" in dict(kernels)
    assert ("hopper_product" in dict(kernels)) == (capability == 90)
    assert [kernel for kernel in kernels if kernel[1] > SHARED_KIB[capability] * 1024] == []
