"""Each layer imports only from those before it, as docs/architecture.md says."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import tripet

LAYERS = """errors atomic builtin hardware host_memory numerics checkpoint structures ops backends model engine nn ase
constraints files motion properties adapters runs training validate bench cli __main__"""


def imports():
    root = Path(tripet.__file__).parent
    for path in root.rglob("*.py"):
        layer = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and layer != "__init__":
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, f"{prefix}{alias.name}.".split(".")) for alias in node.names)


def test_imports_point_one_way():
    order = LAYERS.split()
    upward = {
        (layer, name[1])
        for layer, name in imports()
        if name[0] == "tripet" and name[1] in order[order.index(layer) + 1 :]
    }
    assert upward == set()


def test_only_kernels_import_triton_and_only_bench_the_peers():
    root = Path(tripet.__file__).parent
    users = (path for path in root.rglob("*.py") if re.search(r"^ *(from|import) triton", path.read_text(), re.M))
    assert {path.relative_to(root).parts[:2] for path in users} == {("backends", "kernels")}
    assert {layer for layer, name in imports() if name[0].startswith(("upet", "metat"))} == {"bench"}


def test_help_does_not_wait_for_heavy_imports():
    script = (
        "import contextlib, sys; from tripet.cli import _COMMANDS, main\n"
        "for command in _COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([command, '--help'])\n"
        "print({'torch', 'ase', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")


def test_a_command_can_start_its_workers_before_it_imports_torch():
    script = "import sys, tripet.cli.relax, tripet.runs.opening; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
