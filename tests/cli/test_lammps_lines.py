"""What `tripet lammps` prints. tests/engines runs the lines in LAMMPS."""

from pathlib import Path
from unittest.mock import patch

import pytest
from oracle import checkpoint_path

from tripet.adapters.lammps_setup import plain_style
from tripet.builtin import DEMO_MODEL
from tripet.cli import main


def test_the_lines_pass_on_every_option(capsys):
    command = "lammps --model demo --elements O H O --device cuda:3 --charge -1 --memory-budget 2"
    assert main(command.split()) == 0
    _, function, _ = capsys.readouterr().out.split('"""')
    with patch("tripet.adapters.lammps_script.attach") as attach:
        exec(f"{function}tripet_attach(7)")
    settings = {"device": "cuda:3", "charge": -1, "memory_budget": 2, "precision": "auto"}
    attach.assert_called_once_with(7, elements=["O", "H", "O"], model=str(Path(DEMO_MODEL).absolute()), **settings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--elements O Au", "lacks Au"),
        ("--elements o", "chemical symbols"),
        ("--elements O --variant pbe0", "pbe0"),
        (f"--elements O --model {checkpoint_path('conditioning')} --charge 99", "charge must be"),
        (f"--elements O --model {checkpoint_path('conditioning')} --spin 0", "spin multiplicity must be"),
    ],
)
def test_bad_input_prints_no_lines(arguments, message, capsys):
    assert main(f"lammps --model demo {arguments}".split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize("suffix", ["", "/omp", "/kk", "/kk/device", "/kk/host", "/gpu", "/intel"])
def test_a_style_is_known_under_any_accelerator(suffix):
    assert plain_style(f"nvt/sllod{suffix}") == "nvt/sllod"
