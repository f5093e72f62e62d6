"""Take the manual's measurements that `tripet bench` does not, and write them to docs/data. Neither needs a GPU.

python docs/measure.py optimizers
torchrun --nproc-per-node 8 docs/measure.py exchange
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from ase import Atoms

import tripet
from tripet.bench.cases import CASES
from tripet.bench.workloads import hard_starts
from tripet.hardware import describe

Row = dict[str, Any]


def save(name: str, rows: list[Row]) -> None:
    results = {"version": 1, "benchmark": name, "hardware": describe("cpu"), "rows": rows}
    (Path(__file__).parent / "data" / f"{name}.json").write_text(json.dumps(results) + "\n")


def relaxations(kind: str, starts: list[Atoms], optimizer: str) -> Row:
    potential = tripet.load("demo", device="cpu", precision="fp32")
    relaxed = tripet.relax(starts, potential, optimizer=optimizer, cell="crystals" in kind, fmax=0.02)
    return {
        "case": kind,
        "contender": optimizer,
        "converged": sum(bool(atoms.info["converged"]) for atoms in relaxed),
        "steps": [int(atoms.info["relax_steps"]) for atoms in relaxed],
        "energies_per_atom": [round(atoms.get_potential_energy() / len(atoms), 6) for atoms in relaxed],
    }


def optimizers() -> None:
    kinds = hard_starts(100).items()
    save("optimizers", [relaxations(kind, starts, name) for kind, starts in kinds for name in ("lbfgs", "fire2")])


def exchange() -> None:
    case = CASES["S-17280"]
    atoms = case.single_structure()
    # The ranks share one machine's memory.
    potential = tripet.load(case.load_model(None), device="cpu", precision="fp32", distributed=True, memory_budget=1)
    potential.evaluate([atoms[np.random.default_rng(0).permutation(len(atoms))]])
    sent = [0] * dist.get_world_size()
    dist.all_gather_object(sent, potential.statistics["bytes_exchanged"])
    if dist.get_rank() == 0:
        save("exchange", [{"case": "S-17280", "atoms": len(atoms), "bytes_by_rank": sent}])


if __name__ == "__main__":
    measurements = {"optimizers": optimizers, "exchange": exchange}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=measurements)
    measurements[parser.parse_args().name]()
