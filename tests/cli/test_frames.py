import io

import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian, FixScaled
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tripet.files.reading.formats.xyz import FrameText
from tripet.files.writing.frames import Frame, format_frame

FLOATS = st.floats(allow_nan=False, allow_infinity=False)


def frame_of(atoms):
    return format_frame(Frame(atoms, {"energy": 1.5, "forces": np.zeros((len(atoms), 3))}, {}, {}))


def read_by_ase(text):
    return ase.io.read(io.StringIO(text), format="extxyz")


@given(st.integers(0, 4).flatmap(lambda n: arrays(float, (n, 7), elements=FLOATS)), arrays(float, 7, elements=FLOATS))
def test_ase_reads_back_every_bit(rows, totals):
    atoms = Atoms(numbers=[6] * len(rows), positions=rows[:, :3], cell=np.eye(3) / 3, pbc=[1, 0, 1])
    expected = {"energy": float(totals[0]), "stress": totals[1:], "energies": rows[:, 3], "forces": rows[:, 4:]}
    back = read_by_ase(format_frame(Frame(atoms, expected, {}, {})))
    assert back == atoms
    np.testing.assert_equal(back.calc.results, expected)


@given(st.text("aé \"'\\=[]{}", max_size=8))
def test_text_stays_text(text):
    back = read_by_ase(frame_of(Atoms("H", info={"note": f"<{text}>", "empty": "", "after": 2})))
    assert (back.info["note"], back.info["after"]) == (f"<{text}>", 2)


@given(st.sampled_from(["_JSON ", "_JSON\t", "a pbc=", "a stress "]), st.text('a1 "\\[{', max_size=6))
def test_text_that_looks_like_syntax_stays_text(start, rest):
    text = frame_of(Atoms("H", info={"note": start + rest}))
    assert read_by_ase(text).info == FrameText(1, text).parse().info == {"note": start + rest}


def test_awkward_fields_do_not_shift_the_others():
    atoms = Atoms("H2", info={"title": "two\nlines", "sites": {"0": {"H": 1.0}}})
    atoms.arrays |= {"label": np.array(["", "a b"]), "tensor": np.ones((2, 3, 3)), "flag": np.array([True, False])}
    back = read_by_ase(frame_of(atoms))
    assert back.info == {"title": "two lines", "sites": {"0": {"H": 1.0}}}
    assert (back.arrays["label"].tolist(), back.arrays["flag"].tolist()) == (["_", "a_b"], [True, False])
    assert back.arrays["tensor"].shape == (2, 9)


def test_constraints_survive():
    atoms = Atoms("H5", positions=np.arange(15).reshape(5, 3), cell=[[9, 0, 0], [3, 9, 0], [0, 0, 9]])
    atoms.constraints = [FixAtoms([0]), FixCartesian(1, [1, 0, 0]), FixScaled(2, [0, 1, 0]), FixBondLengths([(3, 4)])]
    back = FrameText(5, frame_of(atoms)).parse()
    for each in (atoms, back):
        each.set_momenta(np.random.default_rng(0).normal(size=(5, 3)))
    np.testing.assert_array_equal(back.get_momenta(), atoms.get_momenta())
