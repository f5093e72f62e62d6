"""`tripet models check`."""

import re

import pytest
from oracle import checkpoint_path

from tripet.bench import model_check, peer
from tripet.cli import main


@pytest.fixture(autouse=True)
def small_structures_only(monkeypatch):
    monkeypatch.delitem(model_check._STRUCTURES, "large crystal")


def test_errors_are_printed_beside_upets(capsys):
    assert main(["models", "check", str(checkpoint_path("solver"))]) == 0
    output = capsys.readouterr().out
    rows = re.findall(r"^ *(crystal|cluster|slab) +\d+ +(fp32|fp16x3|upet) +(\S+) +(\S+)", output, re.MULTILINE)
    assert len(rows) == 3 * (1 + peer.is_installed()) and "PASS" in output
    assert all(0 < float(error) < 1e-4 for row in rows for error in row[2:])


def test_an_error_past_the_limit_fails(capsys, monkeypatch):
    monkeypatch.setattr(peer, "is_installed", lambda: False)
    monkeypatch.setattr(model_check, "limits_for", lambda _, names, __: dict.fromkeys(names, 1e-12))
    assert main(["models", "check", str(checkpoint_path("solver"))]) == 1
    assert "FAIL, crystal: the error of" in capsys.readouterr().out
