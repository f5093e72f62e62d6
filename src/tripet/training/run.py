"""One fine-tuning, from labelled structures to a tuned model."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import partial
from typing import Any

import numpy as np

from tripet.checkpoint.contents import Checkpoint, Tuning
from tripet.checkpoint.llpr import ensemble_name, upgraded
from tripet.engine.llpr import Llpr
from tripet.engine.options import Options
from tripet.engine.potential import Potential
from tripet.engine.results import Result
from tripet.errors import InputError
from tripet.files.reading.summary import describe_many
from tripet.runs.terminal import Terminal
from tripet.training.epochs import Epochs, mean_errors
from tripet.training.examples import Example, dataset_of, elements_of, quantities_of
from tripet.training.llpr import fit_llpr
from tripet.training.saves import Files
from tripet.training.settings import QUANTITIES, TrainingSettings
from tripet.training.start import answered, check_units, energy_shifts, results_of, shifted
from tripet.training.summary import error_table, other_samples, parity_of, relative_change
from tripet.training.trainer import Trainer
from tripet.training.tuned import TunedModel, with_weights


class Run:
    """Every rank makes one, and takes it through `prepare`, `train` and `finish`. Only the leader has `files`."""

    def __init__(
        self,
        base: Checkpoint,
        options: Options,
        settings: TrainingSettings,
        examples: tuple[list[Example], list[Example], list[Example]],
        terminal: Terminal,
        files: Files | None,
    ) -> None:
        """`examples` are those for training, for validation and for replay."""
        self._training, self._validation, self._replay = examples
        self._base, self._options, self._terminal, self._files = base, options, terminal, files
        self._settings = settings
        self._targets = base.select_targets(options.variants or {})
        self._alone = replace(options, distributed=False)
        self._judged = self._validation or self._training
        for name, own in (("training", self._training), ("validation", self._validation)):
            if own and quantities_of(own).isdisjoint(settings.quantities):
                raise InputError(f"the {name} structures have no label whose weight is above 0")
        can_calibrate, has_llpr = (
            "energy" in quantities_of(self._validation),
            Llpr(base, self._targets["energy"]).exists,
        )
        if settings.uncertainty and not can_calibrate:
            raise InputError("--uncertainty needs validation structures that have an energy")
        self._fits_llpr = can_calibrate and (has_llpr or settings.uncertainty)

    def prepare(self) -> None:
        """Check the data against the base model, and make a trainer that starts from its forces, or that resumes."""
        ranks, settings, count = self._terminal.ranks, self._settings, len(self._training)
        # Without its record, a base that is itself tuned does not warn of the elements that it is now to learn.
        potential = Potential(base := replace(self._base, tuning=None), self._alone)
        results = results_of(potential, self._training + self._validation)
        if not settings.trust_units:
            check_units(self._training + self._validation, results)
        self._samples = other_samples(base, elements_of(self._training))
        self._sampled = results_of(potential, self._samples)
        shifts = ranks.broadcast(energy_shifts(self._training, results[:count], max(base.elements)))
        self._before = self._errors(results[-len(self._judged) :], shifts)
        replay = map(partial(answered, shifts=shifts), self._replay, results_of(potential, self._replay))
        self._learnt = [*self._training, *replay]
        self._start, self._device = shifted(base, self._targets["energy"], shifts), potential.device
        self._identity = {"model": base.fingerprint, "variant": potential.variant, "precision": potential.precision}
        self._identity |= {"data": self._digest()} | asdict(replace(settings, uncertainty=False, trust_units=False))
        resumed = ranks.broadcast(self._files.resumed(self._identity) if self._files else None)
        potential.free_memory()
        del potential, results

        data = dataset_of(self._learnt)
        self._trainer = Trainer(self._start, self._options, data, settings)
        self._epochs = Epochs(self._trainer, settings, data, dataset_of(self._judged), bool(self._validation))
        if resumed:
            self._epochs.history, state = resumed
            self._trainer.load_state(state)

    def train(self, save_seconds: float) -> None:
        self._epochs.run(self._terminal, self._device.type, self._save if self._files else None, save_seconds)

    def finish(self) -> TunedModel:
        try:
            return self._finish()
        except BaseException:
            # All the steps have been taken, and must not be lost to what failed after them.
            if self._files:
                with suppress(OSError, InputError):
                    self._save()
            raise

    def _finish(self) -> TunedModel:
        base, files, history = self._base, self._files, self._epochs.history
        model, notes = self._best_model()
        potential = Potential(model, self._alone)
        change = relative_change(self._sampled, results_of(potential, self._samples))
        results = results_of(potential, self._judged)
        before, after = self._before, self._errors(results)
        lines = [*self._account(), *error_table("validation" if self._validation else "training", before, after)]
        if change is not None:
            lines.append(f"on made-up crystals of other elements, the forces have changed by {change:.1%}")
        elements = tuple(sorted(elements_of(self._learnt)))
        tuning = Tuning(base.name, base.fingerprint, self._settings.method, elements)
        model = replace(model, name=files.model.name if files else f"tuned {base.name}", tuning=tuning)
        if files:
            files.write_log(history)
            files.finish(model, parity_of(self._judged, results))
            notes.append(f"wrote {files.model}, {files.log}, {files.plot}")
        parts = {part.name: getattr(model, part.name) for part in fields(model)}
        summary = "\n".join(lines + notes)
        return TunedModel(**parts, errors_before=before, errors_after=after, change_elsewhere=change, summary=summary)

    def _best_model(self) -> tuple[Checkpoint, list[str]]:
        """With notes on what became of its heads and uncertainties."""
        base, energy, notes = self._base, self._targets["energy"], []
        # A direct head that only the replay had labels for has not learnt the data.
        heads = {"energy"} | (set(self._trainer.heads) & quantities_of(self._training) & self._settings.quantities)
        others = base.targets.keys() - self._targets.values() if self._settings.method == "heads" else set()
        model = with_weights(self._start, self._epochs.history.weights, [self._targets[h] for h in heads], others)
        if self._epochs.history.best:
            results = results_of(Potential(model, self._alone), self._learnt)
            model = shifted(model, energy, energy_shifts(self._learnt, results, max(base.elements)))
        if removed := [target for target in base.targets if target not in model.targets]:
            notes.append(f"removed the heads that were not trained: {', '.join(removed)}")
        if self._fits_llpr:
            members = len(upgraded(base.llpr, energy).get(ensemble_name(energy), ()))
            training, validation = ([e.atoms for e in own] for own in (self._learnt, self._validation))
            energies = dataset_of(self._validation).energies
            options: dict[str, Any] = vars(self._alone)
            llpr = fit_llpr(model, training, validation, energies, members, self._settings.seed, **options)
            model = replace(model, llpr=model.llpr | llpr)
            notes.append(f"fitted the uncertainty of {energy}")
        if lost := [
            target for target in model.targets if upgraded(base.llpr, target) and not upgraded(model.llpr, target)
        ]:
            reason = "only the energy's is fitted again, and that needs validation structures with energies"
            notes.append(f"removed the uncertainty of {', '.join(lost)}; {reason}")
        return model, notes

    def _errors(self, results: list[Result], shifts: np.ndarray | None = None) -> dict[str, float]:
        answers = dataset_of(list(map(partial(answered, shifts=shifts), self._judged, results)))
        errors = zip(QUANTITIES, mean_errors(dataset_of(self._judged), answers), strict=True)
        return {name: error for name, error in errors if error is not None}

    def _account(self) -> list[str]:
        history, step = self._epochs.history, self._trainer.step
        trained = f"trained on {describe_many(len(self._training), elements_of(self._training))}"
        trained += f", with {len(self._replay):,} more replayed" * bool(self._replay)
        trained += f", and validated on {len(self._validation):,}" * bool(self._validation)
        ending = "stopped early after" if step < self._epochs.total else "ran"
        kept = f"kept the weights of epoch {history.rows[history.best][0]:,}"
        if not history.best:
            kept = "no epoch improved on the start, so only the atomic energies have changed"
        return [trained, f"{ending} {history.rows[-1][0]:,} epochs ({step:,} steps); {kept}"]

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for own in (self._training, self._validation, self._replay):
            digest.update(len(own).to_bytes(8))
            if own:
                data = dataset_of(own)
                for array in (*data.batch, data.energies, data.forces, data.stresses):
                    digest.update(array.tobytes())
        return digest.hexdigest()

    def _save(self) -> None:
        assert self._files
        self._files.save(self._identity, self._epochs.history, self._trainer.state())
