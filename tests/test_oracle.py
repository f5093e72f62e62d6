import os

import pytest
from oracle import FULL_SET, assert_same, expected_files, read_cases

import tripet


@pytest.mark.parametrize("file", expected_files(), ids=lambda file: file.stem)
def test_fp64_matches_upstream(file):
    path, cases = read_cases(file)
    for variant, pairs in cases.items():
        potential = tripet.load(path, variants={"energy": variant}, precision="fp64")
        for result, (_, expected) in zip(potential.evaluate([atoms for atoms, _ in pairs]), pairs, strict=True):
            assert_same(result, expected, 1e-8)


@pytest.mark.skipif("CI" not in os.environ, reason="only CI is sure to have the full set")
def test_ci_runs_the_full_set():
    assert FULL_SET and len(expected_files()) >= 39
