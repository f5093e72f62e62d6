import pytest


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    """Engines write logs and restart files where they run."""
    monkeypatch.chdir(tmp_path)
