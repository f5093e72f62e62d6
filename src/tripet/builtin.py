"""The model and the structures that ship with the package."""

from pathlib import Path

_DATA = Path(__file__).parent / "data"

DEMO_MODEL = _DATA / "demo" / "pet-demo-xs.ckpt"
STRUCTURES = {name: _DATA / "structures" / f"{name}.xyz" for name in ("water192", "cantor539", "co_pt111")}
