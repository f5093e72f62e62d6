"""Written checkpoints: tripet reads back the same model, and upet and metatrain take the file as their own."""

import subprocess
import sys
from dataclasses import replace

import ase.io
import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from oracle import DATA, VARIANTS, assert_same, checkpoint_path, structure
from test_docs import run

import tripet
from tripet.checkpoint import writer
from tripet.checkpoint.contents import Target, Tuning
from tripet.checkpoint.reader import read_checkpoint
from tripet.checkpoint.writer import write_checkpoint
from tripet.cli import main
from tripet.errors import ModelError

FORMAT_1 = DATA / "tuned-format-1.ckpt.gz"
pytestmark = pytest.mark.filterwarnings("ignore:.*was fine-tuned on")


def rewritten(checkpoint, folder):
    write_checkpoint(checkpoint, folder / "written.ckpt")
    return read_checkpoint(folder / "written.ckpt")


def result_of(model, **options):
    return tripet.load(model, precision="fp64", **options).evaluate_one(structure("chno_periodic"))


def shifted(checkpoint, scale=1.0):
    """With other atomic energies, as the trainer hands it over: the buffers among the weights are stale."""
    energy = checkpoint.targets["energy"]
    return replace(
        checkpoint, targets=checkpoint.targets | {"energy": Target(scale * energy.scales, energy.composition + 1)}
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_written_model_is_the_same_model(variant, tmp_path):
    source = read_checkpoint(checkpoint_path(variant))
    written = rewritten(source, tmp_path)
    assert (written.hypers, written.metadata, written.tuning) == (source.hypers, source.metadata, None)
    assert written.metadata and list(written.targets) == list(source.targets)
    options = {"non_conservative": len(source.targets) == 3, "uncertainty": bool(source.llpr)}
    ours, expected = result_of(written, **options), result_of(source, **options)
    # Merged LoRA weights are rounded to float32.
    assert_same(ours, expected, 1e-5 if variant == "lora" else 0)
    assert ours.uncertainty == expected.uncertainty


def test_the_targets_decide_the_heads_and_their_scales(tmp_path):
    tuned = shifted(read_checkpoint(checkpoint_path("like_mad_1p5")), scale=2)
    tuned = replace(tuned, targets={"energy": tuned.targets["energy"]})
    written = rewritten(tuned, tmp_path)
    assert_same(result_of(written), result_of(tuned), 0)
    assert not [name for name in (*written.targets, *written.weights, *written.llpr) if "non_conservative" in name]


def test_a_float64_model_stays_one(tmp_path):
    source = read_checkpoint(checkpoint_path("solver"))
    weights = {name: value.double() / 1.1 for name, value in source.weights.items() if value.is_floating_point()}
    source = replace(source, weights=weights, rms_epsilon=torch.finfo(torch.float64).eps)
    assert_same(result_of(rewritten(source, tmp_path)), result_of(source), 0)


def test_other_atomic_energies_give_another_fingerprint(tmp_path):
    source = read_checkpoint(checkpoint_path("solver"))
    assert source.fingerprint == "caab28faf162fede4fc0297299a21671fde7fa6e5c20f49c737eaaadeb989dd6"
    assert shifted(source).fingerprint != source.fingerprint
    assert rewritten(shifted(source), tmp_path).fingerprint != rewritten(source, tmp_path).fingerprint


def test_writing_needs_no_metatrain_and_always_gives_the_same_bytes(tmp_path):
    script = (
        "import sys; from pathlib import Path; from tripet.checkpoint import reader, writer\n"
        "writer.write_checkpoint(reader.read_checkpoint(Path(sys.argv[1])), Path(sys.argv[2]))\n"
        "assert not [name for name in sys.modules if name.startswith('metat')]"
    )
    subprocess.run([sys.executable, "-c", script, FORMAT_1, tmp_path / "first.ckpt"], check=True)
    rewritten(read_checkpoint(FORMAT_1), tmp_path)
    assert (tmp_path / "first.ckpt").read_bytes() == (tmp_path / "written.ckpt").read_bytes()


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "model.ckpt").write_text("old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        write_checkpoint(read_checkpoint(FORMAT_1), path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_format_1_opens_whole(capsys):
    model = tripet.load(FORMAT_1, precision="fp64", uncertainty=True)
    base = "ffea9c291ec74db14ffbf1412716e748fdae0e576ad439dd5e4dd55444ee6157"
    assert model.checkpoint.tuning == Tuning("base.ckpt", base, "full", (1, 8))
    assert model.checkpoint.fingerprint == "8519c4d56c3967b71f4695afe134f6f40a91d3a5adcfa9b8d8fd0af9e2d79749"
    result = model.evaluate_one(molecule("H2O"))
    assert (result.energy, result.uncertainty) == pytest.approx((-13.509939839988748, 7.151695153392276), rel=1e-9)
    assert main(["models", "describe", str(FORMAT_1)]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert f"tuned from base.ckpt base fingerprint {base} tuning method full tuned on elements H O " in shown


def test_a_newer_record_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "TUNING_VERSION", 2)
    with pytest.raises(ModelError, match="format 2; a newer tripet"):
        rewritten(read_checkpoint(FORMAT_1), tmp_path)


@pytest.mark.parametrize("variant", ["conditioning", "like_oam_l", "zbl"])
def test_upet_gives_our_answers(variant, tmp_path):
    upet = pytest.importorskip("upet.ase")
    ours = result_of(rewritten(shifted(read_checkpoint(checkpoint_path(variant)), scale=0.5), tmp_path))
    atoms = structure("chno_periodic")
    atoms.calc = upet.UPETCalculator(checkpoint_path=str(tmp_path / "written.ckpt"), device="cpu")
    assert atoms.get_potential_energy() == pytest.approx(ours.energy, rel=1e-5)
    np.testing.assert_allclose(atoms.get_forces(), ours.forces, atol=2e-5 * abs(ours.forces).max())


OPTIONS = """
architecture:
  name: pet
  training: {num_epochs: 1, batch_size: 2, learning_rate: 0.0, finetune: {method: full, read_from: written.ckpt}}
training_set:
  systems: {read_from: labelled.xyz, length_unit: angstrom}
  targets:
    energy: {key: energy, unit: eV, forces: {key: forces}}
    non_conservative_forces: {key: forces, quantity: force, unit: eV/A, sample_kind: atom, type: {cartesian: {rank: 1}}}
validation_set: 0.5
test_set: 0.0
"""


def test_metatrain_exports_it_and_trains_it_further(tmp_path):
    metatomic = pytest.importorskip("metatomic.torch")
    pytest.importorskip("metatrain")
    source = shifted(read_checkpoint(checkpoint_path("like_mad_1p5")), scale=2)
    credit = source.metadata["pet"].replace('"authors": []', '"authors": ["The authors"]')
    tuning = Tuning(source.name, source.fingerprint, "full", (1, 8))
    tuned = rewritten(replace(source, tuning=tuning, metadata=source.metadata | {"pet": credit}), tmp_path)
    frames = [molecule(name) for name in ("H2O", "H2O2", "CH4", "NH3")]
    for atoms, result in zip(frames, tripet.load(tuned).evaluate(frames), strict=True):
        atoms.calc = SinglePointCalculator(atoms, energy=result.energy, forces=result.forces)
    ase.io.write(tmp_path / "labelled.xyz", frames)
    (tmp_path / "options.yaml").write_text(OPTIONS)
    script = "mtt export written.ckpt -o exported.pt && mtt train options.yaml -o further.pt"
    run(["bash", "-c", script], tmp_path, OMP_NUM_THREADS="1")
    assert metatomic.read_model_metadata(str(tmp_path / "exported.pt")).authors == ["The authors"]
    # With no learning the model is unchanged. The labels are its own, so training must find no error in them.
    assert_same(result_of(tmp_path / "further.ckpt"), result_of(tuned), 1e-5)
    log = np.genfromtxt(next(tmp_path.glob("outputs/*/*/train.csv")), delimiter=",", names=True)
    assert log["validation_forces_MAE"][-1] < 0.1  # meV/Å
