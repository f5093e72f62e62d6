"""The files of a fine-tuning, and the restart file that lets it go on."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tripet.atomic import replacing
from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.writer import write_checkpoint
from tripet.errors import InputError
from tripet.files.labels.parity import Parity
from tripet.files.restarts.restart import restart_path_of
from tripet.files.writing.export import as_csv

VERSION = 1
LOG_COLUMNS = ("epoch", "step", "training_loss", "energy_mae_eV_atom", "forces_mae_eV_A", "stress_mae_GPa")

_HASHED = {"data": "other structures or labels", "model": "a base model with other weights"}


@dataclass
class History:
    """What a run knows beyond the trainer's state."""

    rows: list[list[Any]] = field(default_factory=list)
    """One for each validation, with the `LOG_COLUMNS`. What is not known is None."""
    best: int = 0
    """The row of the best weights."""
    loss_sum: float = 0.0
    """Over the steps since the last row."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """The best. It is empty while those are the start's."""

    def log(self) -> str:
        return as_csv([LOG_COLUMNS, *self.rows])


class Files:
    """`OUT.ckpt` and `OUT.png` are written at the end, and `OUT.csv` and `OUT.ckpt.restart` at each save."""

    def __init__(self, model: Path, overwrite: bool, resume: bool, inputs: Iterable[Path]) -> None:
        """It refuses, before any work is done, files that the run could not or may not write."""
        if model.suffix != ".ckpt":
            raise InputError(f"the output is a checkpoint, so its name must end in .ckpt, unlike {model}")
        if not model.parent.is_dir():
            raise InputError(f"cannot write {model}: there is no folder {model.parent}")
        self.model, self.plot, self.log = model, model.with_suffix(".png"), model.with_suffix(".csv")
        self.restart, self._overwrite = restart_path_of(model), overwrite
        self._resumes = resume and self.restart.exists()
        paths = self.restart, self.log, model, self.plot
        self._own = set(paths if overwrite else paths[:2] if self._resumes else ())
        """Those that it may replace."""
        inputs = [path for path in inputs if path.exists()]
        for path in filter(Path.exists, paths):
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            if any(map(path.samefile, inputs)):
                raise InputError(f"{path} is an input, and is never overwritten; choose another output")
            if path not in self._own:
                remedy = ", or --resume to continue its run" * (path == self.restart)
                raise InputError(f"{path} exists; pass --overwrite to replace it{remedy}")
        if not os.access(model.parent, os.W_OK):
            raise InputError(f"cannot write {model}: its folder is read-only")

    def save(self, identity: dict[str, Any], history: History, state: dict[str, Tensor]) -> None:
        header = {"version": VERSION, "identity": identity, "rows": history.rows, "best": history.best}
        arrays: dict[str, Any] = {"header": np.array(json.dumps(header | {"loss_sum": history.loss_sum}))}
        for group, tensors in (("state", state), ("best", history.weights)):
            arrays |= {f"{group}:{name}": tensor.numpy(force=True) for name, tensor in tensors.items()}
        with self._replacing(self.restart) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
        self.write_log(history)

    def write_log(self, history: History) -> None:
        with self._replacing(self.log) as draft:
            draft.write_text(history.log(), encoding="utf-8", newline="")

    def finish(self, model: Checkpoint, parity: Parity) -> None:
        with self._replacing(self.plot) as plot, self._replacing(self.model) as draft:
            write_checkpoint(model, draft)
            parity.plot(plot)
        if self.restart in self._own:
            self.restart.unlink(missing_ok=True)

    @contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """A file that has appeared since the run began, such as another run's, is left alone too."""
        with replacing(path, path in self._own) as draft:
            yield draft
        self._own.add(path)

    def resumed(self, identity: dict[str, Any]) -> tuple[History, dict[str, Tensor]] | None:
        """The history and the trainer's state, if there is a run to continue."""
        if not self._resumes:
            return None
        try:
            with self.restart.open("rb") as file, np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive["header"].item())
                if header["version"] != VERSION:
                    raise InputError(f"{self.restart} has format {header['version']}; a newer tripet is needed")
                groups: dict[str, dict[str, Tensor]] = {"state": {}, "best": {}}
                for group, _, name in (key.partition(":") for key in archive if key != "header"):
                    groups[group][name] = torch.from_numpy(archive[f"{group}:{name}"])
            history = History(header["rows"], header["best"], header["loss_sum"], groups["best"])
            changed = {name: value for name, value in header["identity"].items() if identity[name] != value}
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self.restart} is damaged, or is not a fine-tuning's; to start again, pass --overwrite alone"
            ) from error
        for name, value in changed.items():
            then = _HASHED.get(name, f"{name} {value}, not {identity[name]}")
            raise InputError(f"cannot resume {self.model}: its run began with {then}")
        if self.log.exists() and not (self._overwrite or history.log().encode().startswith(self.log.read_bytes())):
            raise InputError(f"{self.log} is not this run's log; move it away, or pass --overwrite too")
        return history, groups["state"]
