"""The check of the kernels against float64, before their first answer."""

import re
from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk
from fused import DEVICE, load_fused
from oracle import structure

import tripet
from tripet.checkpoint.seeded import SHAPES, seeded_checkpoint
from tripet.engine.planning import Planner
from tripet.errors import KernelError

pytestmark = pytest.mark.kernels

WIDTHS = dict.fromkeys(("d_pet", "d_node", "d_head", "d_feedforward"), 16)
TINY = seeded_checkpoint(replace(SHAPES["xs"], **WIDTHS, num_heads=1, num_gnn_layers=1, cutoff=3.0))
MODEL, ATOMS = ("demo", bulk("Si", cubic=True).repeat(2)) if DEVICE.type == "cuda" else (TINY, structure("dimer"))


@pytest.fixture
def checks(tmp_path, monkeypatch):
    """The sizes that have been checked, with an empty cache."""
    from tripet.engine import first_use

    sizes, run = [], first_use._with_room
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(first_use, "_with_room", lambda *given: sizes.append(given[1]) or run(*given))
    return sizes


def load(**options):
    return load_fused(MODEL, checked=True, **options)


def plant_in_products(monkeypatch):
    from tripet.backends.kernels.products import multiply

    monkeypatch.setattr(multiply, "truncation_loss", lambda *_: 1e-3)


def plant_in_attention(monkeypatch):
    from tripet.backends.kernels.network import attention

    def wrong(arrays, gradients, layout, attend=attention.attend):
        attend(arrays, gradients, layout)
        for rows in gradients.qkv if gradients else ():
            rows *= 1 + 1e-3

    monkeypatch.setattr(attention, "attend", wrong)


@pytest.mark.parametrize("plant", [plant_in_products, pytest.param(plant_in_attention, marks=pytest.mark.gpu)])
def test_a_wrong_kernel_gives_no_answer(plant, checks, monkeypatch, tmp_path):
    plant(monkeypatch)
    potential = load()
    jobs = [potential.evaluate_one, lambda atoms: tripet.relax([atoms], potential)]
    for job in jobs if DEVICE.type == "cuda" else jobs[:1]:
        with pytest.raises(KernelError, match="fused=False") as raised:
            job(ATOMS)
        error, limit = map(float, re.findall(r"\d\.\de-\d+", str(raised.value)))
        assert limit < error < 0.1
    assert not (tmp_path / "cache").exists()


def test_a_pass_is_remembered_for_its_model_and_size(checks, tmp_path):
    expected = load().evaluate_one(ATOMS)
    np.testing.assert_array_equal(load().evaluate_one(ATOMS).forces, expected.forces)
    assert len(checks) == 1
    (record,) = tmp_path.rglob("*.json")
    other = replace(TINY, weights={name: 1.01 * weight for name, weight in TINY.weights.items()})
    paths = [load_fused(model, checked=True)._first_use_check()._path for model in (TINY, other)]
    assert len({*paths, load(precision="tf32x3")._first_use_check()._path}) == 3
    record.write_text("{")
    assert load()._first_use_check()._passed == []


def test_parts_are_checked_without_a_cache_to_write_to(checks, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("a file, so that no folder can be made here")
    monkeypatch.setattr(Planner, "_runs_whole", lambda *_: False)
    potential = load()
    potential._engine.replayer._pool = None
    assert np.isfinite(potential.evaluate_one(ATOMS).energy) and len(checks) == 1
    potential._engine.planner.check_kernels(potential._engine.planner, len(ATOMS), True)
    assert len(checks) == 1


@pytest.mark.gpu
def test_the_check_compiles_no_kernel_of_its_own_and_covers_each_size(checks):
    import gc

    import triton

    def compiled():
        functions = [function for function in gc.get_objects() if issubclass(type(function), triton.JITFunction)]
        return sum(len(cache[0]) for function in functions for cache in function.device_caches.values())

    systems, unchecked = [ATOMS, ATOMS.repeat(4)], load()
    unchecked._engine.planner.check_kernels = lambda *_: None
    expected, before = [unchecked.evaluate_one(atoms) for atoms in systems], compiled()
    potential = load()
    assert [potential.evaluate_one(atoms).energy for atoms in systems] == [result.energy for result in expected]
    assert checks == [64, 4096] and compiled() == before
