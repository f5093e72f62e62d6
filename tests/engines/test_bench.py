import json
from importlib.util import find_spec

import numpy as np
import pytest
from oracle import checkpoint_path, structure

import tripet
from tripet.bench.adapters import measure_adapters
from tripet.cli import main

PACKAGES = {"alchemi": "nvalchemi", "torchsim": "torch_sim", "ipi": "ipi", "lammps": "lammps"}
HOSTS = ["engine", "ase", *(name for name, package in PACKAGES.items() if find_spec(package))]
MODEL = checkpoint_path("solver")


@pytest.mark.parametrize("name", ["water_24", "left_handed", "molecule_zero_cell", "slab_ttf_zero_c"])
def test_every_host_evaluates_new_positions_of_the_same_structure(name, monkeypatch):
    potential, atoms, seen = tripet.load(MODEL, device="cpu"), structure(name), []
    evaluate = potential.evaluate

    def recording(structures, *args, **options):
        seen.append(structures[0].copy())
        return evaluate(structures, *args, **options)

    monkeypatch.setattr(potential, "evaluate", recording)
    times = measure_adapters(potential, atoms, calls=2)
    assert list(times) == HOSTS
    assert min(times.values()) > 0
    assert potential.neighbor_rebuilds == 1
    timed = seen[-2 * len(HOSTS) :]
    assert len({each.positions.tobytes() for each in timed}) == len(timed)
    for each in timed:
        assert (each.numbers == atoms.numbers).all()
        np.testing.assert_allclose(each.get_all_distances(mic=True), atoms.get_all_distances(mic=True), atol=0.01)


def test_command(tmp_path):
    output = tmp_path / "out.json"
    assert main(["bench", "--adapters", "--model", str(MODEL), "--structure", "co_pt111", "-o", str(output)]) == 0
    assert [(row["contender"], row["atoms"]) for row in json.loads(output.read_text())["rows"]] == [
        (name, 38) for name in HOSTS
    ]
