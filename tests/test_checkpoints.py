import gzip
import io
import json
import os
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import DATA, assert_same, checkpoint_path, structure

import tripet
from tripet.checkpoint import archive
from tripet.checkpoint.reader import read_checkpoint
from tripet.errors import InputError, ModelError

SOURCE = checkpoint_path("solver")


def with_pickle(folder, edit):
    """A copy of the checkpoint whose pickle has been edited."""
    with zipfile.ZipFile(SOURCE) as source, zipfile.ZipFile(folder / "edited.ckpt", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, edit(source.read(name)) if name.endswith("data.pkl") else source.read(name))
    return folder / "edited.ckpt"


def test_a_resaved_or_gzipped_file_is_the_same_model(tmp_path):
    (tmp_path / "a model é.ckpt.gz").write_bytes(gzip.compress(SOURCE.read_bytes()))
    atoms = [structure("dimer")]
    for path in (tmp_path / "a model é.ckpt.gz", with_pickle(tmp_path, bytes)):
        assert read_checkpoint(path).fingerprint == read_checkpoint(SOURCE).fingerprint
        assert_same(tripet.load(str(path)).evaluate(atoms)[0], tripet.load(SOURCE).evaluate(atoms)[0], 0)
    assert read_checkpoint(checkpoint_path("lora")).fingerprint != read_checkpoint(SOURCE).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"model_ckpt_versionq\x03K\x10", b"model_ckpt_versionq\x03K\x11", "version 17.*up to 16"),
        (b"X\x03\x00\x00\x00pet", b"X\x03\x00\x00\x00gap", "holds a 'gap' model"),
        (b"X\x08\x00\x00\x00angstrom", b"X\x04\x00\x00\x00bohr", "length unit is 'bohr'"),
        (b"X\x02\x00\x00\x00eV", b"X\x07\x00\x00\x00hartree", "energy unit is 'hartree'"),
        (b"X\x04\x00\x00\x00Bump", b"X\x04\x00\x00\x00Step", "cutoff_function = 'Step'"),
        (b"architecture_name", b"architecture_nome", "not laid out as a metatrain"),
    ],
)
def test_unsupported_contents_are_named(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=message):
        read_checkpoint(with_pickle(tmp_path, lambda data: data.replace(old, new)))


def test_an_llpr_wrapper_gives_its_best_epochs_network():
    (case,) = json.loads((DATA / "llpr_best.json").read_text())["cases"]
    potential = tripet.load(DATA / "llpr_best.ckpt", precision="fp64", uncertainty=True)
    (result,) = potential.evaluate([structure(case["structure"])])
    assert_same(result, case, 1e-8)
    np.testing.assert_allclose(result.uncertainties, case["energies_uncertainty"], rtol=1e-6)


def test_a_variant_is_accepted_as_the_error_spells_it():
    checkpoint, atoms = read_checkpoint(checkpoint_path("energy_variant")), [structure("dimer")]
    with pytest.raises(ModelError, match="no target 'energy/nothing'") as refusal:
        tripet.load(checkpoint, variants={"energy": "nothing"})
    listed = str(refusal.value).rpartition(": ")[2].split(", ")
    for spelling, short in zip(listed, [None, "pbe0"], strict=True):
        potential, expected = (tripet.load(checkpoint, variants={"energy": name}) for name in (spelling, short))
        assert potential.variant == short
        assert_same(potential.evaluate(atoms)[0], expected.evaluate(atoms)[0], 0)


def test_a_models_only_energy_head_needs_no_variant():
    both, atoms = read_checkpoint(checkpoint_path("energy_variant")), [structure("dimer")]
    head = both.targets["energy/pbe0"]
    potential = tripet.load(replace(both, targets={"energy/pbe0": head}))
    assert potential.variant == "pbe0"
    assert_same(potential.evaluate(atoms)[0], tripet.load(both, variants={"energy": "pbe0"}).evaluate(atoms)[0], 0)
    for targets, variant in [(["energy/pbe0", "energy/r2scan"], None), (["energy/pbe0"], "energy")]:
        with pytest.raises(ModelError, match="give one of these as the variant: energy/pbe0"):
            tripet.load(replace(both, targets=dict.fromkeys(targets, head)), variants={"energy": variant})


def test_a_long_range_model_is_refused(tmp_path):
    def enable(data):
        at = data.index(b"\x89", data.index(b"enable"))
        return data[:at] + b"\x88" + data[at + 1 :]

    with pytest.raises(ModelError, match="long-range"):
        read_checkpoint(with_pickle(tmp_path, enable))


def test_other_kinds_of_file_are_named(tmp_path):
    # The newest torch cannot write TorchScript. These members mark it, and tests/test_recipes.py tries a real export.
    with zipfile.ZipFile(tmp_path / "exported.pt", "w") as exported:
        for member in ("data.pkl", "constants.pkl", "code/__torch__.py"):
            exported.writestr(f"exported/{member}", b"")
    (tmp_path / "cut.ckpt").write_bytes(SOURCE.read_bytes()[:100_000])
    (tmp_path / "empty.ckpt").touch()
    for name, message in [
        ("exported.pt", "TorchScript.*needs the .ckpt"),
        ("cut.ckpt", "truncated"),
        ("empty.ckpt", "truncated"),
        ("missing.ckpt", "no model"),
    ]:
        with pytest.raises(ModelError, match=message):
            tripet.load(tmp_path / name)


@pytest.mark.parametrize("function", [os.system, eval])
def test_pickled_code_does_not_run(tmp_path, function):
    marker = tmp_path / "ran"
    command = f"touch {marker}" if function is os.system else f"open({str(marker)!r}, 'w')"

    class Trap:
        def __reduce__(self):
            return function, (command,)

    torch.save({"architecture_name": "pet", "model_data": Trap()}, tmp_path / "trap.ckpt")
    with pytest.raises(ModelError):
        read_checkpoint(tmp_path / "trap.ckpt")
    assert not marker.exists()


def test_the_unpacked_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 100_000)
    (tmp_path / "packed.ckpt.gz").write_bytes(gzip.compress(bytes(200_000)))
    for path in (SOURCE, tmp_path / "packed.ckpt.gz"):
        with pytest.raises(ModelError, match="more than the limit"):
            read_checkpoint(path)


def test_damaged_weights_are_noticed(tmp_path):
    data = bytearray(SOURCE.read_bytes())
    weight = read_checkpoint(SOURCE).weights["edge_embedder.weight"].numpy().tobytes()
    data[data.index(weight) + 2] ^= 1
    (tmp_path / "flipped.ckpt").write_bytes(data)
    with pytest.raises(ModelError, match="damaged"):
        read_checkpoint(tmp_path / "flipped.ckpt")


@pytest.mark.filterwarnings("ignore")
def test_a_fuzzed_pickle_runs_or_is_refused_cleanly(tmp_path):
    random, refused = np.random.default_rng(0), 0

    def mutate(data):
        stream = io.BytesIO(data)
        # The hyperparameters come first, and make the more interesting faults.
        stream.seek(random.integers(random.choice([1500, len(data)])))
        stream.write(random.bytes(random.integers(1, 3)))
        return stream.getvalue()

    for _ in range(80):
        try:
            assert np.isfinite(tripet.load(with_pickle(tmp_path, mutate)).evaluate([structure("dimer")])[0].energy)
        except InputError:
            refused += 1
    assert 20 < refused < 80
