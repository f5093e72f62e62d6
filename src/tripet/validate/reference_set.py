"""Structures with trusted outputs, saved to be checked against later or elsewhere."""

from dataclasses import dataclass

from ase import Atoms

from tripet.errors import InputError
from tripet.validate.candidates import BreakdownError, checked_output
from tripet.validate.documents import Data, Format, PathLike
from tripet.validate.frames import Frame

_FORMAT = Format("tripet-reference-set", 1)
_UNITS = {"length": "angstrom", "energy": "eV", "forces": "eV/angstrom", "stress": "eV/angstrom^3, xx yy zz yz xz xy"}


@dataclass(frozen=True)
class ReferenceSet:
    """`origin` names the calculator, hardware and versions that gave the `outputs`."""

    frames: list[Frame]
    outputs: list[Data]
    origin: Data

    def write(self, path: PathLike) -> None:
        pairs = zip(self.frames, self.outputs, strict=True)
        frames = [{"name": frame.name, "structure": frame.record(), **output} for frame, output in pairs]
        _FORMAT.write(path, {"units": _UNITS, "origin": self.origin, "frames": frames})

    @classmethod
    def read(cls, path: PathLike) -> "ReferenceSet":
        data = _FORMAT.read(path)
        if data.get("units") != _UNITS:
            raise InputError(f"{path} must have the units {_UNITS}")
        try:
            frames, outputs = zip(*map(_read_frame, data["frames"]), strict=True)
            return cls(list(frames), list(outputs), dict(data["origin"]))
        except (KeyError, TypeError, ValueError, BreakdownError) as error:
            raise InputError(f"{path} is a damaged reference set: {type(error).__name__}: {error}") from None


def _read_frame(saved: Data) -> tuple[Frame, Data]:
    atoms = Atoms(**saved["structure"])
    output = checked_output(atoms, saved["energy"], saved["forces"], saved["stress"])
    return Frame.of(str(saved["name"]), atoms), output
