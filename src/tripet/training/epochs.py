"""Take a trainer through its epochs: validate, keep the best weights, stop early, and save."""

import math
import signal
import time
from collections.abc import Callable

import numpy as np
from ase.units import GPa

from tripet.runs.terminal import Terminal
from tripet.training.dataset import Dataset
from tripet.training.saves import History
from tripet.training.settings import QUANTITIES, TrainingSettings
from tripet.training.start import fractions_of
from tripet.training.trainer import Trainer

_ROUND_STEPS = {"cpu": 1, "cuda": 32}
"""Between two looks for a signal or a save. They do not follow the clock, so a resumed run sums its loss alike."""

_NEGLIGIBLE = {"energy": 1e-3, "forces": 1e-3, "stress": 1e-2}
"""Added to each error, so that one that is near zero by luck does not choose the best weights."""

_CALLS_PER_STEP, _OVERHEAD_STEPS, _MOST_SHARE = 4, 1, 0.1
"""A step costs about four force calls, and a validation one step more than its calls. It may take a tenth."""


def mean_errors(labels: Dataset, answers: Dataset, fits_offsets: bool = False) -> list[float | None]:
    """The mean absolute errors of the `QUANTITIES`, in eV/atom, eV/Å and GPa. One that has no labels is None.

    With `fits_offsets`, the energies' errors lose the part that an offset for each element explains.
    """
    sizes, known = np.diff(labels.batch.starts), ~np.isnan(labels.energies)
    energies = ((answers.energies - labels.energies) / sizes)[known]
    if fits_offsets and known.any():
        fractions = fractions_of(labels.batch.numbers, sizes)[1][known]
        energies -= fractions @ np.linalg.lstsq(fractions, energies, rcond=1e-9)[0]
    errors = (
        energies,
        (answers.forces - labels.forces)[~np.isnan(labels.forces)],
        (answers.stresses - labels.stresses)[~np.isnan(labels.stresses)] / GPa,
    )
    return [float(abs(values).mean()) if values.size else None for values in errors]


class Epochs:
    """Unless `chooses`, the validation only fills the log, and the last weights count as the best."""

    def __init__(
        self, trainer: Trainer, settings: TrainingSettings, training: Dataset, validation: Dataset, chooses: bool
    ) -> None:
        self.history, self.total = History(), settings.epochs * trainer.steps_per_epoch
        self._trainer, self._settings, self._validation, self._chooses = trainer, settings, validation, chooses
        share = len(validation.forces) / len(training.forces)
        cost = share / _CALLS_PER_STEP + _OVERHEAD_STEPS / trainer.steps_per_epoch
        self.interval = math.ceil(cost / _MOST_SHARE) * trainer.steps_per_epoch
        """The steps from one validation to the next."""
        # One validation that is worse than the last says little, however many epochs lie between them.
        self._patience = max(settings.patient_epochs * trainer.steps_per_epoch, 2 * self.interval)

    @property
    def is_done(self) -> bool:
        latest, best = (self.history.rows[index][1] for index in (-1, self.history.best))
        return latest == self.total or latest - best >= self._patience

    def run(self, terminal: Terminal, device: str, save: Callable[[], None] | None, save_seconds: float) -> None:
        """Ctrl-C and SIGTERM end it as they would any program, but only after a `save`."""
        trainer, history, saved = self._trainer, self.history, time.monotonic()
        with terminal.deferring_signals(), terminal.progress_bar() as bar:
            row = bar.add_task("steps", total=self.total, completed=trainer.step, note="")
            if not history.rows:
                self._validate(terminal)
            while not (self.is_done or terminal.agree_to_stop()):
                due = min(history.rows[-1][1] + self.interval, self.total)
                steps = min(_ROUND_STEPS[device], due - trainer.step)
                history.loss_sum += steps * trainer.run(steps)
                if trainer.step == due:
                    self._validate(terminal)
                if save and time.monotonic() - saved >= save_seconds:
                    save()
                    saved = time.monotonic()
                forces = history.rows[-1][4]
                bar.update(row, completed=trainer.step, note="" if forces is None else f"force MAE {forces:.4g} eV/Å")
            if self.is_done:
                return
            if save:
                save()
                terminal.stopped(f"after step {trainer.step}")
        raise KeyboardInterrupt if terminal.stop_signal == signal.SIGINT else SystemExit(128 + terminal.stop_signal)

    def _validate(self, terminal: Terminal) -> None:
        trainer, history = self._trainer, self.history
        # The elements' zeros of energy wander, and are fitted again at the end, so they must not count here.
        errors = mean_errors(self._validation, trainer.predict(self._validation), fits_offsets=True)
        # Ranks must decide alike, and their cards may round differently.
        errors = terminal.ranks.broadcast(errors)
        loss = history.loss_sum / (trainer.step - history.rows[-1][1]) if history.rows else None
        history.rows.append([trainer.step // trainer.steps_per_epoch, trainer.step, loss, *errors])
        history.loss_sum = 0.0
        if trainer.step and (not self._chooses or self._score(-1) < self._score(history.best)):
            history.best, history.weights = len(history.rows) - 1, trainer.weights()

    def _score(self, row: int) -> float:
        """A product, so that no quantity counts for more because of its unit."""
        errors = zip(QUANTITIES, self.history.rows[row][3:], strict=True)
        used = self._settings.quantities
        return math.prod(error + _NEGLIGIBLE[name] for name, error in errors if error is not None and name in used)
