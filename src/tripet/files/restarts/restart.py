"""The restart file: what a run was, how much of each of its files is sound, and the state to go on from."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from ase.io.jsonio import object_hook

from tripet.atomic import write_atomically
from tripet.errors import InputError
from tripet.files.restarts.restart_1 import from_format_1

VERSION = 2
OUTPUT, LOG = "output", "log"
"""The names of streams. Those of replicas are their numbers."""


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
    """None at the start."""

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            contents = json.loads(path.read_text(encoding="utf-8"), object_hook=_decode_array)
            version = contents.pop("version")
            if version in (1, VERSION):
                return cls(**from_format_1(contents) if version == 1 else contents)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged, or is not a tripet restart file; --overwrite replaces it") from error
        raise InputError(f"{path} has restart format {version}, and this tripet reads up to {VERSION}; upgrade tripet")

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps({"version": VERSION, **vars(self)}, default=_encode_array))


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    """As bytes, because an optimiser's history has millions of numbers, and digits would take seconds."""
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": base64.b64encode(array.tobytes()).decode()}


def _decode_array(item: dict[str, Any]) -> Any:
    if item.keys() != {"dtype", "shape", "base64"}:
        return object_hook(item)
    return np.frombuffer(base64.b64decode(item["base64"]), item["dtype"]).reshape(item["shape"]).copy()
