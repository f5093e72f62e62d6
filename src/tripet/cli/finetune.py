"""`tripet finetune`."""

import argparse
import os
from pathlib import Path

from tripet.cli.model_options import add_model_options, add_precision_option, model_settings
from tripet.cli.run_options import add_setting, given_settings, value_of
from tripet.motion.settings import NOT_NEGATIVE, POSITIVE_COUNT
from tripet.training.settings import QUANTITIES, STEPS, VALIDATION, TrainingSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "labelled structure files, or folders of them; FILE@0:10 picks frames"
    parser.add_argument("files", nargs="+", metavar="FILE", help=help)
    add_model_options(parser)
    add_precision_option(parser)

    group = parser.add_argument_group("data")
    for quantity in QUANTITIES:
        group.add_argument(f"--{quantity}-key", metavar="NAME", help=f"the field with the reference {quantity}")
    help = f"labelled structures, or the share of the data to hold out (default: {VALIDATION})"
    group.add_argument("--validation", action="append", metavar="FILE|FRACTION", help=help)
    help = "structures on which to keep the base model's answers"
    group.add_argument("--replay", action="append", default=[], metavar="FILE", help=help)
    add_setting(group, TrainingSettings, "trust_units", help="accept labels that seem to be in other units")

    group, count = parser.add_argument_group("training"), value_of(POSITIVE_COUNT)
    add_setting(group, TrainingSettings, "method", "full|lora|heads", "which weights to train")
    add_setting(group, TrainingSettings, "lora_rank", "N")
    group.add_argument("--epochs", type=count, metavar="N", help=f"(default: enough for {STEPS:,} steps)")
    help = "stop after so many without a better model (default: a third of the epochs)"
    group.add_argument("--patience", type=count, metavar="EPOCHS", help=help)
    add_setting(group, TrainingSettings, "batch_size", "N", "structures in a step")
    add_setting(group, TrainingSettings, "learning_rate", "RATE", "at its peak")
    add_setting(group, TrainingSettings, "loss", "mse|mae|huber")
    for quantity in QUANTITIES:
        add_setting(group, TrainingSettings, f"{quantity}_weight", "W", "in the loss")
    add_setting(group, TrainingSettings, "seed", "N")

    group = parser.add_argument_group("output")
    help = "the tuned model; OUT.csv and OUT.png are its log and its plot"
    group.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.ckpt", help=help)
    add_setting(group, TrainingSettings, "uncertainty", help="fit one even if the base model has none")
    group.add_argument("--overwrite", action="store_true", help="replace these files if they exist")
    group.add_argument("--resume", action="store_true", help="continue an interrupted run, if there is one")
    help = "time between updates of OUT.ckpt.restart (default: %(default)g)"
    group.add_argument("--save-every", type=value_of(NOT_NEGATIVE), default=30.0, metavar="SECONDS", help=help)


def run(arguments: argparse.Namespace) -> int:
    from tripet.training.api import finetune

    names = ("precision", "replay", "output", "overwrite", "resume", "save_every", *(f"{q}_key" for q in QUANTITIES))
    options = model_settings(arguments) | {name: getattr(arguments, name) for name in names}
    options |= given_settings(arguments, TrainingSettings) | {"distributed": "WORLD_SIZE" in os.environ}
    tuned = finetune(arguments.files, validation=_validation(arguments.validation), **options)
    if os.environ.get("RANK", "0") == "0" or not options["distributed"]:
        print(tuned.summary)
    return 0


def _validation(given: list[str] | None) -> float | list[str]:
    if not given:
        return VALIDATION
    try:
        return float(given[0]) if len(given) == 1 else given
    except ValueError:
        return given
