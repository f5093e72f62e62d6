"""What the tests of the readers share."""

from pathlib import Path

import numpy as np
import pytest
from ase import units

from tripet.errors import InputError
from tripet.files.reading.requirements import Requirement
from tripet.files.reading.structures import parse_frame, read_entries, read_structure

DATA = Path(__file__).parent / "cli" / "data"
EVERYTHING = ~Requirement.NOTHING
D = 2.0141


def saved(name, text):
    Path(name).write_text(text)
    return name


def read_structures(source, required=Requirement.GEOMETRY):
    for index, entry in enumerate(read_entries(source)):
        yield parse_frame(source, index, entry, required)


def read(name, text, required=EVERYTHING):
    return read_structure(saved(name, text), required)


def program_file(name):
    return (DATA / "programs" / name).read_text()


def changed(text, old, new):
    assert old in text
    return text.replace(old, new)


def assert_refused(name, text, cause):
    with pytest.raises(InputError, match=cause):
        list(read_structures(saved(name, text)))


def assert_deferred(name, text, need, cause):
    """Only a job with this requirement refuses the file. Returns the structure that the other jobs get."""
    with pytest.raises(InputError, match=cause):
        read(name, text, need)
    return read(name, text, ~need)


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-9)


def speeds(atoms):
    """In Å/fs."""
    return atoms.get_velocities() * units.fs


def charge_and_spin(atoms):
    return atoms.info.get("charge", 0), atoms.info.get("spin_multiplicity", atoms.info.get("spin", 1))
