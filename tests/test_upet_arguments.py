"""What `PETCalculator` takes over from upet: direct heads, LLPR, rotational averaging."""

import warnings

import numpy as np
import pytest
import torch
from oracle import checkpoint_path, expected_files, read_cases, structure

from tripet.ase import PETCalculator, UncertaintyWarning
from tripet.builtin import DEMO_MODEL
from tripet.errors import InputError

LLPR = checkpoint_path("like_mad_1p5")


def files_with(field):
    return pytest.mark.parametrize(
        "file", [file for file in expected_files() if f'"{field}"' in file.read_text()], ids=lambda file: file.stem
    )


def each_case(file, **options):
    path, cases = read_cases(file)
    for variant, pairs in cases.items():
        calculator = PETCalculator(path, variants={"energy": variant}, uncertainty_threshold=1e9, **options)
        for atoms, expected in pairs:
            yield calculator, atoms, expected


def assert_close(actual, expected, tolerance=1e-8):
    if expected is not None:
        np.testing.assert_allclose(actual(), expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max()))


precisions = pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp64", 1e-8), pytest.param("fp16x3", 1e-4, marks=pytest.mark.gpu)]
)


@precisions
@files_with("direct_forces")
def test_direct_heads_match_upstream(file, precision, tolerance):
    for calculator, atoms, expected in each_case(file, precision=precision, non_conservative=True):
        atoms.calc = calculator
        assert_close(atoms.get_potential_energy, expected["energy"], tolerance)
        assert_close(atoms.get_forces, expected["direct_forces"], tolerance)
        if atoms.cell.rank == 3:
            assert_close(atoms.get_stress, expected["direct_stress"], tolerance)


@precisions
@files_with("energy_uncertainty")
def test_llpr_matches_upstream(file, precision, tolerance):
    for calculator, atoms, expected in each_case(file, precision=precision):
        for field, getter in {
            "energy_uncertainty": lambda: calculator.get_energy_uncertainty(atoms),  # noqa: B023
            "energies_uncertainty": lambda: calculator.potential.evaluate([atoms])[0].uncertainties,  # noqa: B023
            "energy_ensemble": lambda: calculator.get_energy_ensemble(atoms),  # noqa: B023
            "forces_ensemble": lambda: calculator.get_forces_ensemble(atoms),  # noqa: B023
        }.items():
            assert_close(getter, expected.get(field), tolerance)


@pytest.mark.parametrize(("head", "other"), [("forces", "stress"), ("stress", "forces")])
def test_one_direct_head_leaves_the_other_a_gradient(head, other):
    def results(mode):
        calculator = PETCalculator(LLPR, dtype="float64", non_conservative=mode, uncertainty_threshold=None)
        calculator.calculate(structure("water_24"))
        return calculator.results

    np.testing.assert_allclose(results(head)[head], results(True)[head], atol=1e-12)
    np.testing.assert_allclose(results(head)[other], results(False)[other], atol=1e-12)


def test_the_warning_names_the_uncertain_atoms():
    atoms = structure("molecule")
    values = PETCalculator(LLPR).get_energy_uncertainty(atoms, per_atom=True)
    with pytest.warns(UncertaintyWarning, match="above the threshold") as caught:
        PETCalculator(LLPR, uncertainty_threshold=np.sort(values)[-2:].mean()).get_forces(atoms)
    assert caught.pop(UncertaintyWarning).message.atoms.tolist() == [values.argmax()]
    with warnings.catch_warnings(action="error", category=UncertaintyWarning):
        PETCalculator(LLPR, uncertainty_threshold=None).get_forces(atoms)


def test_what_a_model_lacks_is_not_implemented():
    calculator = PETCalculator(checkpoint_path("solver"))
    assert not calculator.supports_uncertainty
    for getter in (
        calculator.get_energy_uncertainty,
        calculator.get_forces_ensemble,
        calculator.get_stress_uncertainty,
    ):
        with pytest.raises(NotImplementedError):
            getter(structure("water_24"))
    with pytest.raises(InputError, match="disagree"):
        PETCalculator(LLPR, dtype=torch.float64, precision="fp16x3")


@pytest.fixture
def upet():
    with warnings.catch_warnings(action="ignore"):
        yield pytest.importorskip("upet.ase").UPETCalculator


def test_rotational_average_matches_upet(upet):
    options = {"checkpoint_path": str(DEMO_MODEL), "rotational_average_order": 1, "rotational_average_batch_size": 7}
    ours, theirs, atoms = PETCalculator(**options), upet(**options, device="cpu"), structure("skewed_triclinic")
    np.testing.assert_allclose(ours.get_forces(atoms), theirs.get_forces(atoms), atol=1e-4)
    for name in ("energy", "forces_rot_std"):
        np.testing.assert_allclose(ours.results[name], theirs.results[name], atol=1e-4)
    atoms.calc = theirs
    np.testing.assert_allclose(ours.get_stress(atoms), atoms.get_stress(), atol=1e-5)
    assert np.abs(ours.get_forces(atoms) - PETCalculator("demo").get_forces(atoms)).max() > 1e-3


def test_ensembles_match_upet(upet, tmp_path):
    from metatrain.utils.io import load_model

    file = load_model(str(LLPR)).get_checkpoint()
    for target, components in [("non_conservative_forces", 3), ("non_conservative_stress", 9)]:
        file["model_data"]["hypers"]["num_ensemble_members"][target] = 4
        for state in (file["model_state_dict"], file["best_model_state_dict"]):
            random = torch.Generator().manual_seed(0)
            state[f"llpr_ensemble_layers.{target}.weight"] = torch.randn(4 * components, 32, generator=random) / 10
    torch.save(file, tmp_path / "direct.ckpt")
    options = {"checkpoint_path": str(tmp_path / "direct.ckpt"), "uncertainty_threshold": None, "device": "cpu"}
    ours, theirs, atoms = PETCalculator(**options), upet(**options), structure("skewed_triclinic")
    for method, arguments in [
        ("get_energy_ensemble", {"per_atom": True}),
        ("get_forces_uncertainty", {}),
        ("get_stress_ensemble", {}),
        ("get_forces_ensemble", {"non_conservative": True}),
        ("get_stress_uncertainty", {"non_conservative": True}),
    ]:
        expected = getattr(theirs, method)(atoms, **arguments)
        np.testing.assert_allclose(getattr(ours, method)(atoms, **arguments), expected, atol=2e-4, err_msg=method)
