"""Open a `torch.save` archive without running any of its code, and make one without importing its classes."""

import gzip
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tripet.atomic import replacing
from tripet.errors import ModelError

MAX_UNPACKED_BYTES = 32 << 30
"""An XL training checkpoint, with two sets of weights and two optimiser states, unpacks to about 18 GB."""

_DAMAGE = (
    *(zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, struct.error, pickle.UnpicklingError, EOFError),
    *(RuntimeError, ValueError, LookupError, TypeError, AttributeError, AssertionError, OverflowError),
)


class Inert:
    """Stands in for every class or function that a pickle names and torch does not vouch for."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def foreign(name: str, state: Any) -> Inert:
    """What `write_archive` stores as an object of the class with this dotted name."""
    instance = type(name, (Inert,), {"__getstate__": lambda self: self.state})()
    instance.state = state
    return instance


class _Pickler(pickle._Pickler):
    """Python's pickler imports each class that it names. Only its pure-Python form lets that be changed."""

    def save_global(self, obj: Any, name: str | None = None) -> None:
        if isinstance(obj, type) and issubclass(obj, Inert):
            module, _, name = obj.__name__.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(obj, name)  # type: ignore[misc]


def write_archive(contents: Any, path: Path) -> None:
    # Given a file, torch would put the draft's random name into it, and report a full disk as a RuntimeError.
    archive = BytesIO()
    torch.save(contents, archive, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    with replacing(path) as draft:
        draft.write_bytes(gzip.compress(archive.getbuffer(), mtime=0) if path.suffix == ".gz" else archive.getbuffer())


def read_archive(path: Path) -> Any:
    try:
        if path.suffix != ".gz":
            return _load(path, lazily=True)
        with TemporaryDirectory() as folder:
            return _load(_gunzip(path, Path(folder) / "checkpoint"), lazily=False)
    except ModelError:
        raise
    except _DAMAGE as error:
        raise ModelError(
            "not a readable metatrain checkpoint: it is truncated, damaged, or holds code that tripet will not run"
        ) from error


def read_tensor_map(buffer: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The sample labels and the values of a one-block metatensor map that is serialised in a byte tensor."""
    with np.load(BytesIO(buffer.numpy().tobytes()), allow_pickle=False) as members:
        _check_size(sum(member.file_size for member in members.zip.infolist()))
        samples = members["blocks/0/samples"]
        return samples[samples.dtype.names[0]], members["blocks/0/values"]


def tensor_map(block: dict[str, np.ndarray]) -> torch.Tensor:
    """Serialises a metatensor map of one block, given that block's members."""
    buffer = BytesIO()
    members: dict[str, Any] = {"keys": labels("_", [0])} | {f"blocks/0/{name}": array for name, array in block.items()}
    np.savez(buffer, **members)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def labels(names: str, rows: Iterable[int] = ()) -> np.ndarray:
    """metatensor's labels, with a column for each word of `names`."""
    return np.array([(row,) for row in rows], dtype=[(name, "<i4") for name in names.split()])


def _load(path: Path, lazily: bool) -> Any:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        _check_size(sum(member.file_size for member in members))
        if archive.testzip():  # torch does not look at the checksums, and a flipped bit would be a wrong force.
            raise zipfile.BadZipFile
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise ModelError("an exported TorchScript model; tripet needs the .ckpt checkpoint that it was exported from")
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # Mapping the file keeps a training checkpoint's optimiser states out of memory. Only stored members can be mapped.
    mapped = lazily and all(member.compress_type == zipfile.ZIP_STORED for member in members)
    with torch.serialization.safe_globals([(Inert, name) for name in unknown]):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def _gunzip(source: Path, target: Path) -> Path:
    with gzip.open(source) as packed, target.open("wb") as unpacked:
        while piece := packed.read(1 << 24):
            _check_size(unpacked.tell() + len(piece))
            unpacked.write(piece)
    return target


def _check_size(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ModelError(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
