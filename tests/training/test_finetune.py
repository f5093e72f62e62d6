"""`tripet finetune` and `tripet.finetune`, around the training step."""

import csv
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from hypothesis import given
from hypothesis import strategies as st
from oracle import checkpoint_path, structure

import tripet
from tripet.checkpoint.reader import read_checkpoint
from tripet.cli import main
from tripet.engine.results import Result
from tripet.errors import InputError
from tripet.files.labels.rule import Labels, labels_of
from tripet.training import epochs, saves
from tripet.training.examples import Example, dataset_of, elements_of, split
from tripet.training.settings import TrainingSettings
from tripet.training.start import check_units, energy_shifts
from tripet.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*was fine-tuned on")
BASE = checkpoint_path("solver")
QUICK = {"epochs": 2, "batch_size": 4, "learning_rate": 3e-4}
COMMAND = f"finetune data.xyz --model {BASE} -o tuned.ckpt --epochs 2 --batch-size 4 --learning-rate 3e-4"


def frames_for(model=BASE, count=10, factor=1.3, names=("H2O", "H2O2"), **options):
    """The model's own answers times a factor, on a far zero of energy."""
    frames = [molecule(names[index % len(names)], vacuum=1.2, pbc=True) for index in range(count)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.1, seed)
    for atoms, result in zip(frames, tripet.load(model, **options).evaluate(frames), strict=True):
        labels = {name: factor * getattr(result, name) for name in ("energy", "forces", "stress")}
        labels["energy"] -= 100.0 * atoms.numbers.sum()
        atoms.calc = SinglePointCalculator(atoms, **labels)
    return frames


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With labels that can be learnt. A random model's own answers change when training rotates a structure."""
    monkeypatch.chdir(tmp_path)
    for atoms in (frames := frames_for()):
        atoms.calc = EMT()
        atoms.get_stress()
    ase.io.write("data.xyz", frames)
    return tmp_path


def command(extra=""):
    return main([*COMMAND.split(), *extra.split()])


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def after_step(monkeypatch, step, action):
    monkeypatch.setitem(epochs._ROUND_STEPS, "cuda", 1)
    run = Trainer.run

    def watched(trainer, steps):
        loss = run(trainer, steps)
        if trainer.step == step:
            action()
        return loss

    monkeypatch.setattr(Trainer, "run", watched)


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("tripet.files.labels.parity.Parity.plot", lambda _, path: path.write_text("plot"))


def test_the_command_writes_a_better_model_its_log_and_its_plot(folder, capsys):
    assert command("--validation data.xyz@:4") == 0
    assert names_in(folder) == ["data.xyz", "tuned.ckpt", "tuned.csv", "tuned.png"]
    printed, (first, *_, last) = capsys.readouterr().out, csv.DictReader(Path("tuned.csv").read_text().splitlines())
    assert "trained on 10 structures of H, O, and validated on 4" in printed and "other elements" in printed
    assert (first["step"], last["step"]) == ("0", "6")
    held, tuned = ase.io.read("data.xyz", ":4"), tripet.load("tuned.ckpt")
    for row, model in ((first, tripet.load(BASE)), (last, tuned)):
        errors = [result.forces - atoms.get_forces() for atoms, result in zip(held, model.evaluate(held), strict=True)]
        assert float(row["forces_mae_eV_A"]) == pytest.approx(abs(np.concatenate(errors)).mean(), rel=1e-3)
    assert float(last["forces_mae_eV_A"]) < float(first["forces_mae_eV_A"])
    frames = ase.io.read("data.xyz", ":")
    for parity in (0, 1):  # The atomic energies fit each of the two compositions.
        own = frames[parity::2]
        errors = [r.energy - atoms.get_potential_energy() for atoms, r in zip(own, tuned.evaluate(own), strict=True)]
        assert abs(np.mean(errors)) < 1e-4
    record = tuned.checkpoint.tuning
    assert (record.base_fingerprint, record.elements) == (read_checkpoint(BASE).fingerprint, (1, 8))


def test_the_start_has_the_base_forces_and_the_new_zero_and_can_win():
    frames = frames_for(factor=1)
    tuned = tripet.finetune(frames, BASE, validation=frames, epochs=1, learning_rate=1e-2)
    assert "no epoch improved" in tuned.summary and tuned.change_elsewhere == 0
    assert tuned.errors_after == pytest.approx(tuned.errors_before) and max(tuned.errors_before.values()) < 1e-3
    atoms = structure("chno_periodic")
    ours, base = (tripet.load(model).evaluate_one(atoms) for model in (tuned, BASE))
    np.testing.assert_array_equal(ours.forces, base.forces)
    shifts = -100.0 * atoms.numbers * np.isin(atoms.numbers, (1, 8))
    np.testing.assert_allclose(ours.energies - base.energies, shifts, atol=1e-3)


def test_one_composition_moves_the_atomic_energies_only_along_it():
    water = Example(Atoms("H2O"), "", 0, Labels(10.0, None, None, {}, [], []))
    shifts = energy_shifts([water] * 3, [Result(0.0, None, None, None)] * 3, 8)
    np.testing.assert_allclose(shifts, [0, 4, 0, 0, 0, 0, 0, 0, 2])


@given(st.lists(st.sets(st.integers(1, 5), min_size=1), min_size=6, max_size=20), st.floats(0.01, 0.99), st.integers(0))
def test_a_split_loses_no_structure_and_trains_on_every_element(compositions, fraction, seed):
    examples = [Example(Atoms(sorted(numbers)), "", index) for index, numbers in enumerate(compositions)]
    training, held = split(examples, fraction, seed)
    assert held and elements_of(training) == elements_of(examples)
    assert sorted(example.frame for example in training + held) == list(range(len(examples)))


def test_it_stops_early_and_keeps_the_best_weights_not_the_last(monkeypatch):
    scripted, snapshots, predict = iter([5.0, 2.0, 3.0, 4.0]), [], Trainer.predict
    monkeypatch.setattr(epochs, "mean_errors", lambda *_, **__: [None, next(scripted), None])
    monkeypatch.setattr(epochs, "_MOST_SHARE", 10)
    monkeypatch.setattr(Trainer, "predict", lambda t, data: (snapshots.append(t.weights()), predict(t, data))[1])
    tuned = tripet.finetune(frames_for(count=3), BASE, epochs=50, patience=2)
    assert "stopped early after 3 epochs (3 steps); kept the weights of epoch 1" in tuned.summary
    name = "edge_embedder.weight"
    assert [torch.equal(tuned.weights[name], own[name].float().cpu()) for own in snapshots] == [0, 1, 0, 0]


def test_the_default_length_is_one_of_steps():
    lengths = [TrainingSettings(batch_size=16).with_default_length(count).epochs for count in (10, 500, 10**6)]
    assert lengths == [6000, 188, 10]


@pytest.mark.parametrize(
    ("variant", "method"),
    [("like_mad_1p5", "full"), ("legacy", "lora"), ("conditioning", "heads")],
)
@pytest.mark.filterwarnings("ignore:.*(torch.jit|atomic energy uncertainties)")
def test_upet_gives_the_tuned_models_answers(variant, method, tmp_path):
    upet = pytest.importorskip("upet.ase")
    base, path, atoms = checkpoint_path(variant), tmp_path / "tuned.ckpt", structure("chno_periodic")
    frames = frames_for(base, 4)
    for own in (*frames[:2], atoms):
        own.info["charge"] = 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(epochs.Epochs, "_score", lambda _, row: row)
        tuned = tripet.finetune(frames, base, method=method, validation=0.3, uncertainty=True, **QUICK)
    tuned.save(path)
    ours = tripet.load(tuned, precision="fp64", uncertainty=True).evaluate_one(atoms)
    assert abs(ours.forces - tripet.load(base).evaluate_one(atoms).forces).max() > 1e-3 * abs(ours.forces).max()
    with pytest.MonkeyPatch.context() as patch:
        # Scripting the model would take seconds, and changes no answer.
        script = torch.jit.script
        patch.setattr(
            torch.jit,
            "script",
            lambda x, *rest, **more: x if isinstance(x, torch.nn.Module) else script(x, *rest, **more),
        )
        theirs = upet.UPETCalculator(checkpoint_path=str(path), device="cpu")
    assert theirs.get_potential_energy(atoms) == pytest.approx(ours.energy, rel=1e-6)
    np.testing.assert_allclose(theirs.get_forces(atoms), ours.forces, atol=2e-5 * abs(ours.forces).max())
    assert theirs.get_energy_uncertainty(atoms) == pytest.approx(ours.uncertainty, rel=1e-2)


def test_heads_are_trained_or_removed_and_the_uncertainty_is_fitted_again():
    base = read_checkpoint(checkpoint_path("like_mad_1p5"))
    frames = frames_for(base, 4)
    for atoms in frames:
        del atoms.calc.results["stress"]
    del frames[0].calc.results["forces"]
    tuned = tripet.finetune(frames, base, validation=frames, replay=[structure("chno_periodic")], **QUICK)
    forces, stress = (base.select_targets({})[head] for head in ("forces", "stress"))
    assert list(tuned.targets) == ["energy", forces] and f"not trained: {stress}" in tuned.summary
    ensemble = "llpr_ensemble_layers.energy.weight"
    assert tuned.llpr[ensemble].shape == base.llpr[ensemble].shape and len(tuned.llpr) == 4
    assert not torch.equal(tuned.llpr["multiplier_energy_uncertainty"], base.llpr["multiplier_energy_uncertainty"])
    tuned = tripet.finetune(frames, base, validation=0, epochs=1)
    assert not tuned.llpr and "removed the uncertainty of energy" in tuned.summary


@pytest.mark.parametrize("method", ["full", "heads"])
def test_other_variants_stay_only_on_an_unchanged_network(method):
    base = read_checkpoint(checkpoint_path("energy_variant"))
    (other,) = (target for target in base.targets if target.startswith("energy/"))
    variants = {"energy": other}
    tuned = tripet.finetune(frames_for(base, 2), base, variants=variants, method=method, validation=0, epochs=2)
    assert other in tuned.targets and ("energy" in tuned.targets) == (method == "heads")
    if method == "heads":
        ours, before = (tripet.load(model).evaluate_one(molecule("H2O")) for model in (tuned, base))
        assert ours.energy == before.energy


def test_replay_has_the_starts_own_answers(monkeypatch):
    seen, make = [], Trainer.__init__
    monkeypatch.setattr(Trainer, "__init__", lambda *arguments: (seen.extend(arguments), make(*arguments))[1])
    replay = frames_for(count=2, factor=7, names=("CH3OH",))
    tuned = tripet.finetune(frames_for(count=4), BASE, replay=replay, validation=0, epochs=1)
    _, start, _, data, _ = seen
    results = tripet.load(start).evaluate(replay)
    np.testing.assert_allclose(data.energies[4:], [result.energy for result in results], atol=1e-3)
    np.testing.assert_allclose(data.forces[-6:], results[1].forces, atol=1e-4)
    assert tuned.tuning.elements == (1, 6, 8)


def test_a_run_that_is_resumed_after_each_mishap_has_the_same_bits(folder, no_plot, monkeypatch):
    monkeypatch.setattr(epochs, "_MOST_SHARE", 10)
    monkeypatch.setitem(epochs._ROUND_STEPS, "cuda", 1)
    assert command("-o whole.ckpt") == 0
    whole, base = (read_checkpoint(path).weights["edge_embedder.weight"] for path in (Path("whole.ckpt"), BASE))
    assert not torch.equal(whole, base)
    taken, run = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda trainer, steps: (taken.append(trainer.step), run(trainer, steps))[1])

    def fail(*_, **__):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
        assert command() == 130
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, 5, lambda: patch.setattr(np, "savez", fail))
        assert command("--resume --save-every 0") == 2
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, 6, lambda: Path("tuned.ckpt").write_text("mine"))
        assert command("--resume") == 2 and Path("tuned.ckpt").read_text() == "mine"
    Path("tuned.ckpt").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saves, "write_checkpoint", fail)
        assert command("--resume") == 2
    assert [name for name in names_in(folder) if "whole" not in name] == ["data.xyz", "tuned.ckpt.restart", "tuned.csv"]
    assert command("--resume") == 0 and taken == [0, 1, 2, 3, 4, 4, 5]
    for suffix in ("ckpt", "csv"):
        assert Path(f"tuned.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()


def test_only_the_same_run_is_resumed(folder, monkeypatch, capsys):
    after_step(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        command()
    restart = Path("tuned.ckpt.restart")
    saved = restart.read_bytes()

    def refusal(extra):
        assert command(extra) == 2
        return capsys.readouterr().err

    assert "or --resume" in refusal("")
    assert "with batch_size 4, not 2" in refusal("--resume --batch-size 2")
    assert "other structures" in refusal("--resume --validation 0.5")
    Path("tuned.csv").write_text("mine")
    assert "not this run's log" in refusal("--resume")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saves, "VERSION", 0)
        assert "newer tripet" in refusal("--resume")
    assert restart.read_bytes() == saved
    restart.write_bytes(saved[: len(saved) // 2])
    assert "damaged" in refusal("--resume")


@pytest.mark.parametrize("name", ["tuned.ckpt", "tuned.csv", "tuned.png"])
def test_no_file_is_replaced_unasked(name, folder, capsys):
    Path(name).write_text("mine")
    assert (command(), command("--resume")) == (2, 2)
    assert f"{name} exists" in capsys.readouterr().err and Path(name).read_text() == "mine"


def test_a_wandering_zero_of_energy_does_not_choose_the_best_model():
    frames = [Example(atoms, "", 0, labels_of(atoms)) for atoms in frames_for(count=3)]
    labels = dataset_of(frames)
    answers = labels._replace(energies=labels.energies + [atoms.numbers.sum() for atoms, *_ in frames])
    assert epochs.mean_errors(labels, answers) == pytest.approx([(10 / 3 + 18 / 4 + 10 / 3) / 3, 0, 0])
    assert epochs.mean_errors(labels, answers, fits_offsets=True) == pytest.approx([0, 0, 0], abs=1e-9)


def rescaled(quantity, factor):
    def change(frames):
        for atoms in frames:
            atoms.calc.results[quantity] *= factor

    return change


def unlabelled(frames):
    for atoms in frames:
        atoms.calc = None


@pytest.mark.parametrize(
    ("change", "extra", "message"),
    [
        (unlabelled, "", "no energy, force or stress label"),
        (lambda frames: frames[3].numbers.put(0, 92), "", "data.xyz, structure 3"),
        (lambda frames: frames[2].info.update(stress_unit="kbar"), "", "data.xyz, structure 2: stress is left out"),
        (rescaled("forces", 1 / 51.4), "", "forces labels of data.xyz are about 0.025"),
        (rescaled("forces", -1), "", "opposite sign"),
        (rescaled("stress", 160.2), "", "stress labels"),
        (rescaled("energy", 23.06), "", "energy labels"),
        (None, "--forces-key absent", "--forces-key absent gave no label"),
        (None, "--dispersion pbe", "takes no --dispersion"),
        (None, "--lora-rank 2", "needs --method lora"),
        (None, "--validation 1", "validation needs"),
        (None, "--validation 0 --uncertainty", "needs validation structures"),
        (None, "--energy-weight 0 --forces-weight 0 --stress-weight 0", "weight"),
        (None, "--learning-rate 1e30", "not finite"),
        (None, "-o tuned.pt", "must end in .ckpt"),
        (None, "--model tuned.ckpt", "is an input"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(no field|without labels|looks like)")
def test_bad_input_is_refused_and_overwrites_nothing(change, extra, message, folder, capsys):
    if change:
        change(frames := frames_for(count=34))
        ase.io.write("data.xyz", frames)
    Path("tuned.ckpt").write_text("old")
    assert command(f"--overwrite {extra}") == 2
    assert message in capsys.readouterr().err
    assert names_in(folder) == ["data.xyz", "tuned.ckpt"] and Path("tuned.ckpt").read_text() == "old"


def test_units_are_judged_for_each_file_and_can_be_trusted(folder):
    rescaled("forces", 23.06)(frames := frames_for())
    ase.io.write("kcal.xyz", frames)
    data = ["data.xyz"] * 4 + ["kcal.xyz"]
    with pytest.raises(InputError, match=r"labels of kcal\.xyz"):
        tripet.finetune(data, BASE)
    assert tripet.finetune("kcal.xyz", BASE, epochs=1, trust_units=True).errors_before["forces"] > 0


@pytest.mark.parametrize("relaxed_by", ["the labels' code", "the model"])
def test_the_small_forces_of_relaxed_structures_are_not_taken_for_another_unit(relaxed_by):
    residuals, errors = np.random.default_rng(0).normal(size=(2, 1000, 3))
    small, large = 0.01 * residuals, 0.01 * residuals + 0.2 * errors
    labels, answers = (large, small) if relaxed_by == "the model" else (small, large)
    example = Example(Atoms("H1000"), "", 0, Labels(None, labels, None, {"forces": "forces"}, [], []))
    check_units([example], [Result(0.0, None, answers, None)])
    with pytest.raises(InputError, match="another unit"):
        check_units([example], [Result(0.0, None, labels / 23, None)])


def test_a_shared_calculator_is_refused_and_the_input_is_left_alone():
    frames, calculator = frames_for(count=3), EMT()
    with pytest.warns(UserWarning, match=r"without labels is left out \(the data, structure 3\)"):
        assert "trained on 2 structures" in tripet.finetune([*frames, molecule("H2")], BASE, epochs=1).summary
    assert frames[0].info == {} and frames[0].calc.results.keys() == {"energy", "forces", "stress"}
    for atoms in frames:
        atoms.calc = calculator
        atoms.get_forces()
    with pytest.raises(InputError, match="structure 0: its calculator's results are for other positions"):
        tripet.finetune(frames, BASE)


def test_two_ranks_give_the_model_of_one(folder, no_plot):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "tripet"]
    extra = "--device cpu --validation 0 --save-every 0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    arguments = f"{COMMAND} {extra}".split()
    outcome = subprocess.run([*torchrun, *arguments], env=environment, capture_output=True, text=True, timeout=240)
    assert outcome.returncode == 0, outcome.stderr[-2000:]
    assert outcome.stdout.count("wrote tuned.ckpt") == 1
    assert command(f"{extra} -o alone.ckpt") == 0
    shared, alone, base = (
        tripet.load(m).evaluate_one(molecule("H2O")).forces for m in ("tuned.ckpt", "alone.ckpt", BASE)
    )
    assert abs(shared - alone).max() < 0.01 * abs(alone - base).max()


def test_the_benchmark_times_whole_epochs(monkeypatch, capsys):
    from tripet.bench import training

    narrow = replace(training.SHAPES["s"], d_pet=16, d_node=16, d_head=16, d_feedforward=16, num_heads=1, cutoff=3.0)
    monkeypatch.setitem(training.SHAPES, "s", narrow)
    monkeypatch.setitem(training.SIZES, "cpu", (2, 1, (2,), 1))
    assert main(["bench", "--training", "--no-peers", "--device", "cpu"]) == 0
    (row,) = (line.split() for line in capsys.readouterr().out.splitlines() if "batch 2" in line)
    assert row[2:4] == ["2", "auto"] and float(row[4]) > 0
