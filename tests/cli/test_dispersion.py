import ase.io
import pytest
from oracle import checkpoint_path, structure

import tripet
from tripet.bench import steps
from tripet.cli import main

pytest.importorskip("tad_dftd3")

MD, D3 = "md water.xyz --ensemble nvt --temperature 300 -o out.xyz", "--dispersion pbe --dispersion-reach 8"


@pytest.fixture(autouse=True)
def water(folder):
    structure("water_24").write("water.xyz")


def test_eval_adds_it(cli):
    cli(f"eval water.xyz {D3} -o out.xyz")
    potential = tripet.load(checkpoint_path("solver"), precision="fp64", dispersion="pbe", dispersion_reach=8)
    (expected,) = potential.evaluate([ase.io.read("water.xyz")])
    assert ase.io.read("out.xyz").get_potential_energy() == pytest.approx(expected.energy, abs=1e-8)


def test_a_run_resumes_only_with_the_same(cli, refused):
    cli(f"{MD} {D3} --steps 1")
    for other in ("", "--dispersion pbe", "--dispersion r2scan --dispersion-reach 8"):
        refused(f"{MD} {other} --steps 2 --resume", "its dispersion was D3(BJ) for pbe to 8 Å")
    cli(f"{MD} {D3.replace('pbe', 'PBE')} --steps 2 --resume")


def test_a_validation_resumes_only_with_the_same(cli, refused):
    validate = "validate --structure water.xyz --checks single-point"
    cli(f"{validate} {D3}")
    refused(validate, "other candidates")


def test_a_benchmark_case_brings_its_own(monkeypatch):
    asked = []
    monkeypatch.setattr(steps, "run_case", lambda *given: asked.append((given[3]["dispersion"], given[4])) or [])
    main(["bench", "--cases", "dispersion"])
    assert asked == [("r2scan", False)] * 2
