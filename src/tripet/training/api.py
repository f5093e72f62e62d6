"""`tripet.finetune`, which the command calls too."""

import os
import warnings
from dataclasses import fields, replace
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any

from ase.data import chemical_symbols

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.hub import DEFAULT_MODEL
from tripet.engine.options import Options
from tripet.engine.potential import Model, open_checkpoint
from tripet.engine.ranks import join_ranks
from tripet.errors import InputError
from tripet.files.labels.rule import LabelKeys
from tripet.files.reading.requirements import Requirement
from tripet.motion.settings import NOT_NEGATIVE
from tripet.runs.ranks import RankGroup
from tripet.runs.terminal import Terminal
from tripet.training.examples import Data, Sources, elements_of, quantities_of, split
from tripet.training.run import Run
from tripet.training.saves import Files
from tripet.training.settings import FRACTION, VALIDATION, TrainingSettings
from tripet.training.tuned import TunedModel

_LOAD_OPTIONS = ("variants", "device", "precision", "strategy", "fused", "memory_budget", "distributed")


def finetune(
    data: Data,
    model: Model = DEFAULT_MODEL,
    *,
    version: str | None = None,
    validation: float | Data = VALIDATION,
    replay: Data = (),
    energy_key: str | None = None,
    forces_key: str | None = None,
    stress_key: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    save_every: float = 30.0,
    **options: Any,
) -> TunedModel:
    """Train `model` further on labelled `Atoms` or files. The options are those of `tripet finetune`.

    With `output`, it saves as it goes, and writes the command's files.
    """
    settings, running = _sorted_options(options)
    NOT_NEGATIVE.check("save_every", save_every)
    if is_fraction := isinstance(validation, Real):
        FRACTION.check("validation", validation)
    if (overwrite or resume) and output is None:
        raise InputError("overwrite and resume need an output")
    if not isinstance(model, str | os.PathLike | Checkpoint):
        raise InputError(f"model is a path, a published name or a checkpoint, not a {type(model).__name__}")
    given: dict[str, Any] = {"the data": data, "the validation set": () if is_fraction else validation}
    sources = [Sources(own, role) for role, own in (given | {"the replay set": replay}).items()]
    ranks = RankGroup()
    if running.distributed and (joined := join_ranks(running.device)):
        ranks, running = RankGroup(joined.rank, joined.size), replace(running, device=joined.device)
    read = chain(*(own.inputs.paths() for own in sources), [] if isinstance(model, Checkpoint) else [Path(model)])
    files = Files(Path(output), overwrite, resume, read) if output is not None and ranks.leads else None

    def warn(text: str) -> None:
        if ranks.leads:
            warnings.warn(text, stacklevel=3)

    running.check_device()
    base, keys = open_checkpoint(model, version), LabelKeys(energy_key, forces_key, stress_key)
    required = Requirement.GEOMETRY
    required |= Requirement.CHARGE_AND_SPIN if base.hypers.system_conditioning else Requirement.NOTHING
    if names := [name for own in sources for name in own.inputs.passed_over]:
        warn(f"passed over what is not named like a structure file: {names[0]}" + " and more" * (len(names) > 1))
    training = sources[0].labelled(required, keys, warn)
    for quantity, key in keys._asdict().items():
        if key and quantity not in quantities_of(training):
            raise InputError(f"--{quantity}-key {key} gave no label")
    if isinstance(validation, Real):
        training, held = split(training, float(validation), settings.seed)
    else:
        held = sources[1].labelled(required, keys, warn)
    if unseen := elements_of(held) - elements_of(training):
        warn(f"the data lack the validation set's {', '.join(chemical_symbols[z] for z in sorted(unseen))}")
    replayed = sources[2].unlabelled(required)
    if "epochs" not in options:
        settings = settings.with_default_length(len(training) + len(replayed))
    run = Run(base, running, settings, (training, held, replayed), Terminal("finetune", ranks), files)
    run.prepare()
    run.train(save_every)
    return run.finish()


def _sorted_options(options: dict[str, Any]) -> tuple[TrainingSettings, Options]:
    if options.pop("dispersion", None) is not None or options.pop("dispersion_reach", None) is not None:
        raise InputError(
            "fine-tuning takes no --dispersion, since the network learns the labels as they are; add it when you run "
            "the tuned model, if the labels lack it"
        )
    running = {name: options.pop(name) for name in _LOAD_OPTIONS if name in options}
    if unknown := options.keys() - {option.name for option in fields(TrainingSettings)}:
        raise InputError(f"unknown option {min(unknown)}")
    if "lora_rank" in options and options.get("method") != "lora":
        raise InputError("--lora-rank needs --method lora")
    return TrainingSettings(**options), Options(**running)
