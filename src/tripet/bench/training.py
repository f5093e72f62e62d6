"""Time whole epochs of fine-tuning, beside metatrain's."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from tripet.bench import peer, workloads
from tripet.bench.cases import Case
from tripet.bench.timing import peak_memory_gib, reset_peak_memory, seconds
from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.seeded import SHAPES
from tripet.engine.options import Options
from tripet.engine.potential import open_checkpoint
from tripet.errors import InputError
from tripet.files.labels.rule import labels_of
from tripet.runs.ranks import RankGroup
from tripet.runs.terminal import Terminal
from tripet.training.epochs import Epochs
from tripet.training.examples import Example, dataset_of
from tripet.training.settings import TrainingSettings
from tripet.training.trainer import Trainer

SIZES = {"cuda": (1024, 64, (16, 128), 10), "cpu": (8, 1, (4,), 2)}
"""The structures for training and for validation, the batch sizes, and the epochs that are timed."""

_PEER_EPOCHS = 3


def run_training(
    settings: dict[str, Any], precisions: list[str], device: torch.device, with_peer: bool
) -> Iterator[dict[str, Any]]:
    """`settings` has the other arguments of `load`. Without a model, it is the seeded S."""
    options = {name: value for name, value in settings.items() if name not in ("model", "version")}
    model = Case(settings["model"] or SHAPES["s"], list).load_model(settings["version"])
    count, held, batch_sizes, epochs = SIZES[device.type]
    frames = _labelled(count + held)
    for size in batch_sizes:
        case = {"case": f"batch {size}", "count": count}
        for precision in precisions:
            own = Options(**options, precision=precision)
            row = _own_row(open_checkpoint(model), own, frames[:count], frames[count:], size, epochs, device)
            yield case | {"contender": precision} | row
        if with_peer and find_spec("metatrain"):
            epoch = _peer_epoch(model, frames[:count], frames[count:], size, device)
            yield case | {"contender": "metatrain", "step_ms": 1e3 * epoch * size / count}


def _labelled(count: int) -> list[Atoms]:
    """The labels are noise, which does not change the time."""
    random, frames = np.random.default_rng(0), workloads.crystals(count)
    for atoms in frames:
        energy, forces = random.normal(0, 1), random.normal(0, 1, (len(atoms), 3))
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces, stress=random.normal(0, 0.01, 6))
    return frames


def _own_row(
    model: Checkpoint,
    options: Options,
    training: list[Atoms],
    validation: list[Atoms],
    size: int,
    epochs: int,
    device: torch.device,
) -> dict[str, Any]:
    data, held = (dataset_of([Example(a, "", 0, labels_of(a)) for a in own]) for own in (training, validation))
    settings = TrainingSettings(epochs=1 + epochs, batch_size=size)
    others, start = reset_peak_memory(device), time.perf_counter()
    trainer = Trainer(model, options, data, settings)
    trainer.run(trainer.steps_per_epoch)
    trainer.predict(held)
    first, loop = time.perf_counter() - start, Epochs(trainer, settings, data, held, chooses=False)
    wall = seconds(lambda: loop.run(Terminal("bench", RankGroup()), device.type, None, 0))
    step = 1e3 * wall / (epochs * trainer.steps_per_epoch)
    return {"step_ms": step, "first_epoch_s": first, "peak_gib": peak_memory_gib(device, others)}


def _peer_epoch(
    model: Checkpoint | Path, training: list[Atoms], validation: list[Atoms], size: int, device: torch.device
) -> float:
    """The seconds of metatrain's fastest epoch after its first, between the lines that it prints for them."""
    with TemporaryDirectory() as folder, peer.checkpoint_file(model) as path:
        tuning = {"method": "full", "read_from": str(path.absolute())}
        hypers = {"batch_size": size, "num_epochs": 100, "finetune": tuning}
        options = {"seed": 0, "device": device.type, "architecture": {"name": "pet", "training": hypers}}
        for name, frames in (("training_set", training), ("validation_set", validation)):
            ase.io.write(Path(folder, f"{name}.xyz"), frames)
            targets = {"energy": {"key": "energy", "unit": "eV", "forces": True, "stress": True}}
            options[name] = {"systems": {"read_from": f"{name}.xyz", "length_unit": "angstrom"}, "targets": targets}
        Path(folder, "options.yaml").write_text(json.dumps(options))
        command, ends, line = [sys.executable, "-um", "metatrain", "train", "options.yaml"], [], ""
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
            for line in run.stdout or ():
                ends += [time.perf_counter()] * bool(re.search(r"Epoch: +\d+", line))
                if len(ends) == _PEER_EPOCHS:
                    run.terminate()
                    return float(np.diff(ends).min())
    raise InputError(f"metatrain did not train ({line.strip()}); --no-peers leaves it out")
