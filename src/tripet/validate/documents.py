"""JSON files that name their format and version, and are never left half written."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tripet.atomic import write_atomically
from tripet.errors import InputError

Data = dict[str, Any]
PathLike = str | os.PathLike[str]


def write_text(path: PathLike, text: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(path), text)


def to_json(data: Any) -> str:
    return json.dumps(data, allow_nan=False, default=lambda array: array.tolist())


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def stamp(self, data: Data) -> Data:
        return {"format": self.name, "version": self.version} | data

    def write(self, path: PathLike, data: Data) -> None:
        write_text(path, to_json(self.stamp(data)) + "\n")

    def read(self, path: PathLike) -> Data:
        try:
            data = json.loads(Path(path).read_text(encoding="utf-8"))
        except ValueError as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        if not isinstance(data, dict) or data.get("format") != self.name:
            raise InputError(f"{path} is not a {self.name} file")
        if (found := data.get("version")) not in range(1, self.version + 1):
            raise InputError(f"{path} has format version {found}; this tripet reads up to version {self.version}")
        return data
