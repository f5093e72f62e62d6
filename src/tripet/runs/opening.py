"""Open a command's session. torch is imported only once the workers are starting, so that the two overlap."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tripet.errors import InputError
from tripet.files.labels.rule import USUAL_KEYS, LabelKeys
from tripet.files.reading.inputs import Inputs
from tripet.files.restarts.output import Destination
from tripet.runs.stopwatch import Stopwatch
from tripet.runs.workers import Workers, worker_count

if TYPE_CHECKING:
    from tripet.engine.potential import Model, Potential
    from tripet.runs.session import Session

_SECONDS_PER_BYTE = {"eval": 3e-7, "relax": 1e-6, "md": 0, "elastic": 2e-5, "phonons": 1.5e-4, "neb": 3e-6}
"""About how long one core takes to parse, analyse and format the structures in one byte of input."""


@contextmanager
def open_session(
    command: str,
    inputs: Inputs,
    destination: Destination,
    model: dict[str, Any],
    given: Collection[str] = (),
    uncertainty_threshold: float = math.inf,
    label_keys: LabelKeys = USUAL_KEYS,
) -> Iterator["Session"]:
    """`model` has `load`'s arguments. With a finite threshold, a model that has uncertainties gives them.

    Under `torchrun`, all ranks compute each step of `md` together.
    """
    seconds = sum(path.stat().st_size for path in inputs.paths()) * _SECONDS_PER_BYTE[command]
    # Only torch can say whether there is a GPU, and which rank leads, so the workers may prove idle.
    with Workers(worker_count("cpu" if model["device"] == "cpu" else "cuda", seconds)) as workers:
        from tripet.engine.ranks import join_ranks
        from tripet.runs.ranks import RankGroup
        from tripet.runs.session import Session

        ranks, stopwatch = RankGroup(), Stopwatch()
        if joined := join_ranks(model["device"]):
            model = model | {"device": joined.device, "distributed": command == "md"}
            ranks = RankGroup(joined.rank, joined.size)
        with stopwatch.timed("loading"):
            potential = _load(uncertainty_threshold < math.inf, **model)
        if not worker_count(potential.device.type, seconds * ranks.leads):
            workers.dismiss()
        session = Session(
            command, inputs, destination, potential, ranks, workers, stopwatch, given, uncertainty_threshold, label_keys
        )
        if names := inputs.passed_over:
            shown = ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)
            session.warn(f"passed over what is not named like a structure file: {shown}")
        if "uncertainty_threshold" in given and not potential.options.uncertainty:
            raise InputError(
                f"--uncertainty-threshold needs a model with uncertainties, unlike {potential.checkpoint.name}"
            )
        yield session


def _load(wants_uncertainty: bool, model: "Model", version: str | None, **options: Any) -> "Potential":
    from tripet.engine.llpr import has_energy_uncertainty
    from tripet.engine.options import Options
    from tripet.engine.potential import load, open_checkpoint

    Options.of(options).check_device()
    checkpoint = open_checkpoint(model, version)
    has_llpr = has_energy_uncertainty(checkpoint, options["variants"])
    return load(model=checkpoint, uncertainty=wants_uncertainty and has_llpr, **options)
