"""Errors against an input's labels."""

import io
import re
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import voigt_6_to_full_3x3_stress
from ase.units import Bohr, GPa, Hartree, kcal, mol

from tripet.files.labels.rule import LabelKeys, labels_of
from tripet.files.reading.formats.xyz import FrameText
from tripet.files.writing.frames import Frame, format_frame, without_labels
from tripet.validate import frames


def errors(text):
    return {name: (float(a), float(b)) for name, a, b in re.findall(r"(?m)^([a-z, ]+?) +(\d\S*) +(\d\S*)  [eG]", text)}


@pytest.mark.parametrize("spelling", ["ase", "REF_", "virial"])
def test_errors_are_those_put_into_the_labels(cli, mixture, calculator, spelling):
    shifts = []
    for atoms, result in zip(mixture, calculator.potential.evaluate(mixture), strict=True):
        shifts.append(0.5 * atoms.numbers.mean())
        labels = {"energy": result.energy + shifts[-1] * len(atoms), "forces": result.forces + np.array([0.3, 0, 0])}
        labels |= {} if result.stress is None else {"stress": result.stress - 2 * GPa}
        atoms.calc = SinglePointCalculator(atoms, **(labels if spelling == "ase" else {}))
        if spelling == "REF_":
            atoms.calc.results["energy"] = 99.0
            atoms.arrays["REF_forces"] = labels.pop("forces")
            atoms.info |= {f"REF_{name}": value for name, value in labels.items()}
        elif spelling == "virial":
            atoms.calc.results["energy"], atoms.arrays["force"] = labels["energy"], labels["forces"]
            if "stress" in labels:
                atoms.info["virial"] = -voigt_6_to_full_3x3_stress(labels["stress"]) * atoms.get_volume()
    unlabelled = mixture[0].copy()
    unlabelled.info, unlabelled.arrays = (
        {"REF_energy": np.nan},
        {n: unlabelled.arrays[n] for n in ("numbers", "positions")},
    )
    ase.io.write("in.xyz", [*mixture, unlabelled])
    found = errors(cli("eval in.xyz -o out.xyz --plot parity.png").out)
    assert found["energy"] == pytest.approx((np.mean(shifts), np.mean(np.square(shifts)) ** 0.5), rel=1e-3)
    assert found["energy, offsets fitted"] == pytest.approx((0, 0), abs=1e-6)
    assert found["forces"] == pytest.approx((0.1, 0.3 / 3**0.5), rel=1e-3)
    assert found["stress"] == pytest.approx((2, 2), rel=1e-3)
    assert Path("parity.png").read_bytes().startswith(b"\x89PNG")
    assert errors(cli("eval in.xyz -o out.xyz --resume").out) == found


def test_no_errors_without_labels_and_no_fit_to_one_structure(cli, crystal):
    run = cli("eval crystal.xyz -o once.xyz --plot parity.png", 2)
    assert "MAE" not in run.out and "needs labels" in run.err
    out = cli("eval once.xyz -o twice.xyz").out
    assert "too few structures" in out and errors(out).keys() == {"energy", "forces", "stress"}
    assert max(max(pair) for pair in errors(out).values()) < 1e-10


STRESS = np.array([0.01, 0.02, 0.03, 0.004, 0.005, 0.006])
FORCES = np.array([[0.5, -0.25, 1], [-0.5, 0.25, -1]])
VOLUME = 60.0


def numbers(values):
    return '"' + " ".join(map(str, np.ravel(values))) + '"'


def nine(voigt):
    return numbers(voigt_6_to_full_3x3_stress(voigt))


def frame(fields, column="forces", forces=FORCES):
    rows = (f"C {x} 0 0 {numbers(force)[1:-1]}\n" for x, force in zip((0, 1.4), forces, strict=True))
    return f'2\nLattice="3 0 0 0 4 0 0 0 5" Properties=species:S:1:pos:R:3:{column}:R:3 {fields}\n' + "".join(rows)


def through_eval(atoms):
    results = {"energy": 9.0, "forces": np.ones((2, 3)), "stress": np.ones(6), "energies": np.ones(2)}
    text = format_frame(Frame(atoms, results, {"source_index": 0}, {}))
    assert ase.io.read(io.StringIO(text), format="extxyz").get_potential_energy() == 9
    return FrameText(2, text).parse()


def labels_in(text, **keys):
    """An input, and the frame that `eval` writes for it, must give the same."""
    atoms = FrameText(2, text).parse()
    labels, again = labels_of(atoms, LabelKeys(**keys)), labels_of(through_eval(atoms), LabelKeys(**keys), True)
    np.testing.assert_equal(labels[:3], again[:3])
    assert (len(labels.notes), labels.problems) == (len(again.notes), again.problems)
    return labels


ATOMIC = frame(
    f"energy={-3 / Hartree} stress={nine(STRESS / GPa)} energy-unit=hartree force-unit=Ha/Bohr stress_units=GPa",
    forces=FORCES / Hartree * Bohr,
)


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (ATOMIC, {}),
        (ATOMIC.replace(" energy-unit=hartree", "").replace(" stress=", " Ha stress="), {}),
        (ATOMIC.replace("energy-", "e_").replace("force-", "f_"), {}),
        (ATOMIC.replace("energy-unit", "unit_of_energy"), {}),
        (frame(f"energy=-3 stress={nine(STRESS / GPa)} units=GPa scf_converged=T"), {}),
        (frame(f"energy=-3 stress={numbers(STRESS)}"), {}),
        (frame(f"free_energy=-3 stresses={nine(STRESS)}", "force"), {}),
        (frame(f"Energy=-3 virial={numbers(-STRESS * VOLUME)} energy_cutoff=500", "dft_force"), {}),
        (frame(f"energy=-3 free_energy=-3 stress={numbers(STRESS)} virial={nine(-STRESS * VOLUME)}"), {}),
        (
            frame(
                f"REF_energy=-1500 REF_energy_unit=meV/atom stress={nine(STRESS)} forces_unit=eV/Å stress_unit=eV/A^3"
            ),
            {},
        ),
        (
            frame(
                f'energy={-3 * mol / kcal} virial={nine(-STRESS * VOLUME * mol / kcal)} EnergyUnits="kcal mol-1" '
                "unit_forces=a.u.",
                forces=FORCES / Hartree * Bohr,
            ),
            {},
        ),
        (
            frame(f"U0={-3 / Hartree} U0_unit=Eh stress_GPa={numbers(STRESS / GPa)}", "gradients", -FORCES),
            {"energy": "U0", "forces": "gradients", "stress": "stress_GPa"},
        ),
        (
            frame(f"energy_per_atom=-1.5 pbe_virial={nine(-STRESS * VOLUME)}"),
            {"energy": "energy_per_atom", "forces": "forces", "stress": "pbe_virial"},
        ),
    ],
)
def test_labels_come_in_ev_and_angstrom(text, keys):
    labels = labels_in(text, **keys)
    for found, expected in zip(labels, (-3, FORCES, STRESS), strict=False):
        np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert labels.notes == labels.problems == []


@pytest.mark.parametrize(
    ("fields", "left", "level", "cause"),
    [
        (f"REF_stress={nine(0 * STRESS)} config_stress_weight=0.0", {"forces"}, "notes", "config_stress_weight is 0"),
        (f"virial={nine(0 * STRESS)} config_virials_weight=0", {"forces"}, "notes", "weight is 0"),
        ("energy=0 config_forces_weight=0", {"energy"}, "notes", "weight is 0"),
        ("energy=0 config_weight=0", set(), "notes", "weight is 0"),
        ("energy=nan", {"forces"}, "notes", "not finite"),
        ("stress=None", {"forces"}, "notes", "six or nine"),
        ('virial="1 2 3"', {"forces"}, "notes", "six or nine"),
        ("pbe_energy=1", {"forces"}, "notes", "--energy-key pbe_energy"),
        ("energy=1 free_energy=2", {"energy", "forces"}, "notes", "--energy-key free_energy"),
        (f"stress={nine(STRESS)} virial={nine(STRESS * VOLUME)}", {"forces"}, "problems", "contradicts virial"),
        (f"stress={nine(STRESS)} stress_unit=kbar", {"forces"}, "problems", "stress_unit=kbar"),
        ("energy=1 energy_unit=hartree", {"energy"}, "problems", "force_unit="),
        ("energy=1 units=kcal/mol", {"energy"}, "problems", "force_unit="),
        ("energy=1 energy_unit=a.u.", {"energy"}, "problems", "force_unit="),
        ("energy=1 units=real", set(), "problems", "units=real"),
        ("force_unit=hartree", set(), "problems", "force_unit=hartree"),
    ],
)
def test_what_is_left_out_is_named(fields, left, level, cause):
    labels = labels_in(frame(fields))
    assert labels.fields.keys() == left == {name for name in LabelKeys._fields if getattr(labels, name) is not None}
    assert cause in getattr(labels, level)[0]


def test_a_virial_replaces_a_placeholder_and_an_option_settles_a_contradiction():
    text = frame(f"stress={nine(0 * STRESS)} virial={nine(-STRESS * VOLUME)} WEIGHTS")
    weighted = labels_in(text.replace("WEIGHTS", "config_stress_weight=0 config_virials_weight=1"))
    for labels in (weighted, labels_in(text.replace("WEIGHTS", ""), stress="virial")):
        np.testing.assert_allclose(labels.stress, STRESS)
        assert not labels.problems


@pytest.mark.parametrize("name", ["energy", "REF_energy"])
def test_the_units_of_labels_are_never_those_of_our_results(name):
    atoms = FrameText(2, ATOMIC.replace(" energy=", f" virial={nine(-STRESS * VOLUME / Hartree)} {name}=")).parse()
    for _ in range(3):
        atoms = through_eval(atoms)
        assert "energy-unit" not in atoms.info
        for each, is_output in ((atoms, False), (through_eval(atoms), True)):
            ours = labels_of(each, LabelKeys("energy"), is_output)
            assert (ours.energy, ours.forces.max(), ours.stress.max(), ours.problems) == (9, 1, 1, [])
            key = "input_energy" if name == "energy" else name
            assert labels_of(each, LabelKeys(key), is_output).energy == pytest.approx(-3)


def test_eval_says_what_it_left_out_and_takes_keys_when_resumed(cli):
    Path("in.xyz").write_text(frame(f"pbe_energy=-3 stress={nine(STRESS)} virial={nine(STRESS * VOLUME)}") * 3)
    run = cli("eval in.xyz -o out.xyz", 2)
    error, note = run.err.splitlines()
    assert "contradicts" in error and "--energy-key pbe_energy picks it (structure 0 and 2 more)" in note
    assert errors(run.out).keys() == {"forces"}
    found = errors(cli("eval in.xyz -o out.xyz --resume --energy-key pbe_energy --stress-key stress").out)
    assert found["energy"][0] == pytest.approx(abs(ase.io.read("out.xyz").get_potential_energy() + 3) / 2, rel=1e-3)
    assert "pbe gave no label" in cli("eval in.xyz -o out.xyz --resume --energy-key pbe --stress-key stress", 2).err


@pytest.mark.parametrize("command", ["relax --fmax 99", "md --ensemble nve --steps 1"])
def test_moving_the_atoms_drops_all_that_could_be_scored(cli, command):
    stale = f"TotEnergy=1 U0=2 dft_stresses={nine(STRESS)} energy-unit=Ha config_forces_weight=0 REF_dipole=1"
    Path("in.xyz").write_text(frame(f"{stale} energy_cutoff=500 energy_method=PBE config_type=bulk", "dft_force"))
    cli(f"{command} in.xyz -o out.xyz --energy-key U0")
    before, after = ase.io.read("in.xyz"), ase.io.read("out.xyz")
    assert before.info.keys() & after.info.keys() == {"energy_cutoff", "energy_method", "config_type"}
    assert not any("dft" in name or "input" in name for name in (*after.info, *after.arrays))


def test_the_validator_finds_the_same_labels():
    labels = frames.Frame.of("a", FrameText(2, ATOMIC.replace(" energy=", " REF_energy=")).parse()).labels
    np.testing.assert_allclose([labels["energy"], *labels["stress"]], [-3, *STRESS])
    with pytest.warns(UserWarning, match="pbe_energy looks like a label"):
        frames.Frame.of("a", FrameText(2, frame("pbe_energy=1")).parse())


def test_short_names_get_a_note_and_are_dropped():
    text = frame(f"E_pbe=1 dft_E0=2 Escf=3 vir={numbers(STRESS)} e_fermi=4", "frc")
    assert sorted(note.split()[0] for note in labels_in(text).notes) == ["E_pbe", "Escf", "dft_E0", "frc", "vir"]
    moved = without_labels(FrameText(2, text).parse())
    assert [*moved.info, *moved.arrays] == ["e_fermi", "numbers", "positions"]
