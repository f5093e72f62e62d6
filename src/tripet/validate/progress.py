"""Measurements kept on disk as they finish, so that an interrupted validation can go on."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from tripet.errors import InputError
from tripet.validate.documents import Data, Format, to_json

_FORMAT = Format("tripet-validation-progress", 1)
START_AFRESH = "choose another directory, or restart to replace it"


@dataclass(frozen=True)
class Progress:
    """One candidate's measurements. Without a `folder`, nothing is kept."""

    folder: Path | None
    candidate: str

    def load(self, key: str) -> Data | None:
        path = self._path(key)
        return _FORMAT.read(path)["data"] if path and path.exists() else None

    def save(self, key: str, data: Data) -> Data:
        """Returns the data as `load` will, so that a resumed run is judged on the same values."""
        if path := self._path(key):
            _FORMAT.write(path, {"candidate": self.candidate, "data": data})
        return json.loads(to_json(data))

    def _path(self, key: str) -> Path | None:
        # A name is any text, so it is hashed to make a file name.
        owner = hashlib.sha256(self.candidate.encode()).hexdigest()[:16]
        return self.folder / f"{key}.{owner}.json" if self.folder else None


def claim_directory(directory: Path, identity: Data, restart: bool) -> Path:
    """The folder for this validation's progress. Another validation's results are only replaced on request."""
    folder = directory / "progress"
    study = Progress(folder, "")
    if restart:
        for path in folder.glob(f"*.{'[0-9a-f]' * 16}.json"):
            path.unlink()
    elif earlier := study.load("study"):
        current = json.loads(to_json(identity))
        if changed := [key for key, value in current.items() if _differ(earlier.get(key), value)]:
            raise InputError(f"{directory} holds a validation with other {' and '.join(changed)}; {START_AFRESH}")
    elif any(directory.glob("report.json")):
        raise InputError(f"{directory} holds a report that cannot be resumed; {START_AFRESH}")
    study.save("study", identity)
    return folder


def _differ(earlier: object, current: object) -> bool:
    """Keys that `earlier` lacks are ignored, since settings added by a later release did not affect it."""
    if isinstance(earlier, dict) and isinstance(current, dict):
        return current | earlier != current
    return earlier != current
