"""The restart file: a run's settings, how much of each of its files was saved, and the state to go on from."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase.io.jsonio import object_hook

from tripet.atomic import write_atomically
from tripet.errors import InputError
from tripet.files.restarts.migrations import from_format_1, from_format_2
from tripet.files.restarts.schema import check_state

VERSION = 3
OUTPUT, LOG = "output", "log"
"""The names of a run's files in `streams`. A replica's file is named by its number."""


def restart_path_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.restart")


@dataclass
class Restart:
    settings: dict[str, Any]
    """What a run that resumes must have in common with this one."""
    implied: list[str] = field(default_factory=list)
    """The settings that had no option when the run began. A command that does not give them takes them from here."""
    streams: dict[str, list[int]] = field(default_factory=dict)
    """Each file's length and CRC-32."""
    state: dict[str, Any] | None = None
    """It is None before the first save. `schema` says what it holds."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            contents = json.loads(path.read_text(encoding="utf-8"), object_hook=_decode_array)
            version = contents.pop("version")
            if version in (1, 2):
                contents = from_format_2(from_format_1(contents) if version == 1 else contents, path.with_suffix(""))
            if version in (1, 2, VERSION):
                restart = cls(*(contents[key] for key in ("settings", "implied", "streams", "state")))
                if restart.state is not None:
                    check_state(restart.state, restart.settings)
                return restart
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            message = f"{path} is damaged, or is not a tripet restart file ({cause}); --overwrite replaces it"
            raise InputError(message) from error
        raise InputError(f"{path} has restart format {version}, and this tripet reads up to {VERSION}; upgrade tripet")

    def write(self, path: Path) -> None:
        contents = {"settings": self.settings, "implied": self.implied, "streams": self.streams, "state": self.state}
        write_atomically(path, json.dumps({"version": VERSION, **contents}, default=_encode_array))


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    """Store it as bytes: an optimiser's history has millions of numbers, and digits would take seconds."""
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def _decode_array(item: dict[str, Any]) -> Any:
    if item.keys() != {"dtype", "shape", "base64"}:
        return object_hook(item)
    return np.frombuffer(base64.b64decode(item["base64"]), item["dtype"]).reshape(item["shape"]).copy()
