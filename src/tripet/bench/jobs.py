"""Time whole jobs of the commands, each beside its floor: what its force calls alone would take."""

import csv
import io
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.filters import UnitCellFilter
from ase.optimize import FIRE2

from tripet.bench import peer, workloads
from tripet.bench.cases import Case
from tripet.bench.properties import peer_seconds
from tripet.bench.timing import seconds
from tripet.checkpoint.contents import Hypers
from tripet.checkpoint.seeded import SHAPES
from tripet.engine.potential import Potential
from tripet.files.reading.formats.xyz import split_frames
from tripet.files.reading.inputs import Inputs
from tripet.files.reading.structures import read_structure
from tripet.files.restarts.output import Destination
from tripet.motion.settings import ElasticSettings, MDSettings, NebSettings, PhononSettings, RelaxSettings
from tripet.properties.elastic import Elastic
from tripet.properties.neb import Neb
from tripet.properties.phonons import Phonons
from tripet.properties.protocol import Property
from tripet.runs.batches import run_batches
from tripet.runs.derived import DerivedFiles
from tripet.runs.dynamics import run_dynamics
from tripet.runs.opening import open_session
from tripet.runs.properties import run_property
from tripet.runs.session import Session
from tripet.runs.trajectories import RunOptions
from tripet.structures.packing import pack

_DISTINCT = 4000
"""A longer file repeats its structures, which takes as long to compute and far less to make."""
_FLOOR_STRUCTURES, _FLOOR_ATOMS = 300, 16_384
_FLOOR_SECONDS = {"cpu": 0.3, "cuda": 2.0}
"""A GPU runs faster for its first second, until it meets its power cap. A job runs for longer than that."""
_WARM_UP_STRUCTURES = 1000
_PEER_STRUCTURES = 6
_CPU_DIVISOR = 200


@dataclass(frozen=True)
class Job:
    model: Hypers | str
    structures: Callable[[int], list[Atoms]]
    count: int
    """Of structures, or of the steps of dynamics."""
    settings: RelaxSettings | MDSettings | None = None
    logs: bool = False
    has_peer: bool = False
    command: str = ""
    """If it computes a property, with the default settings."""


def _water(repeat: tuple[int, int, int], _: int) -> list[Atoms]:
    return [read_structure("water192").repeat(repeat)]


_BOX = partial(_water, (1, 1, 1))
_NVT = MDSettings("nvt", temperature=300.0)
_NPT = replace(_NVT, ensemble="npt")

JOBS = {
    "screen": Job("demo", workloads.crystals, 4000, RelaxSettings(0.02, cell=True), has_peer=True),
    "relax-40": Job(SHAPES["s"], workloads.crystals, 4000, RelaxSettings(1e-12, steps=40, cell=True)),
    "eval": Job(SHAPES["s"], workloads.crystals, 50_000),
    "slabs": Job("demo", workloads.slabs, 500, RelaxSettings(0.03)),
    "molecules": Job("demo", workloads.molecules, 4000, RelaxSettings(0.01)),
    "nvt-192": Job("demo", _BOX, 3000, _NVT),
    "nvt-192-log": Job("demo", _BOX, 2000, _NVT, logs=True),
    "npt-32": Job("demo", lambda _: [bulk("Cu", cubic=True) * 2], 2000, _NPT),
    "replicas-32": Job("demo", _BOX, 400, replace(_NVT, replicas=32)),
    "npt-17280": Job("demo", partial(_water, (3, 5, 6)), 300, _NPT),
    "elastic": Job("demo", workloads.ordered_crystals, 500, has_peer=True, command="elastic"),
    "phonons": Job("demo", workloads.ordered_crystals, 500, has_peer=True, command="phonons"),
    "neb": Job("demo", workloads.vacancy_hops, 200, has_peer=True, command="neb"),
}
_PROPERTIES: dict[str, Callable[[], Property]] = {
    "elastic": lambda: Elastic(ElasticSettings()),
    "phonons": lambda: Phonons(PhononSettings()),
    "neb": lambda: Neb(NebSettings()),
}
CPU_JOBS = ["screen", "slabs", "molecules", "nvt-192", "npt-32"]


def run_job(name: str, model: dict[str, Any], device: torch.device, with_peer: bool) -> Iterator[dict[str, Any]]:
    """`model` has the other arguments of `load`. On a CPU the job is shorter."""
    job = JOBS[name]
    if job.command == "phonons" and not find_spec("phonopy"):
        warnings.warn("the job phonons was left out, since phonopy is not installed", stacklevel=1)
        return
    if device.type == "cpu":
        job = replace(job, count=max(job.count // _CPU_DIVISOR, 2))
    structures, frames = _input(job.structures, min(job.count, _DISTINCT))
    model = model | {"model": Case(job.model, list).load_model(model["version"])}
    is_md = isinstance(job.settings, MDSettings)
    with TemporaryDirectory() as folder:
        # So that the kernels are compiled.
        _run(replace(job, count=2 if is_md else min(job.count // 4 + 1, _WARM_UP_STRUCTURES)), frames, model, folder)
        wall, session, workers = _run(job, frames, model, folder)
        row = {"case": name, "contender": session.potential.precision, "count": job.count, "seconds": wall}
        row |= (_property if job.command else _dynamics if is_md else _batches)(job, structures, session, wall)
    spent = session.stopwatch.seconds
    yield row | {"workers": workers, **spent, "other": wall - sum(spent.values())}
    if with_peer and job.has_peer:
        calculator = peer.upet_calculator(model["model"], device)
        if job.command:
            calls = session.stopwatch.calls[1]
            total = peer_seconds(_PROPERTIES[job.command](), structures, calls, session.potential, calculator)
        else:
            total = _peer_seconds(job, structures, calculator)
        yield {"case": name, "contender": "upet", "count": job.count, "seconds": total}


@cache
def _input(make: Callable[[int], list[Atoms]], count: int) -> tuple[list[Atoms], list[str]]:
    """The structures, and each one's text. Several jobs share them."""
    structures, text = make(count), io.StringIO()
    ase.io.write(text, structures, format="extxyz")
    return structures, [frame.text for frame in split_frames(text.getvalue().splitlines(keepends=True))]


def _run(job: Job, frames: list[str], model: dict[str, Any], folder: str) -> tuple[float, Session, int]:
    """Gives the seconds from before the workers start until they are gone, the session, and how many there were."""
    settings, paths = (
        job.settings,
        [Path(folder) / name for name in ("in.xyz", "final.xyz")[: 1 + (job.command == "neb")]],
    )
    for place, path in enumerate(paths):
        own = frames[place * len(frames) // len(paths) :]
        path.write_text("".join(own if isinstance(settings, MDSettings) else islice(cycle(own), job.count)))
    output = Path(folder) / ("out.csv" if job.command else "out.xyz")
    destination = Destination(
        output, lambda: paths, overwrite=True, resume=False, save_seconds=30, is_table=bool(job.command)
    )
    command = job.command or ("md" if isinstance(settings, MDSettings) else "relax" if settings else "eval")
    start = time.perf_counter()
    with (
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        open_session(command, Inputs(list(map(str, paths))), destination, model) as session,
    ):
        workers = session.workers.count
        if job.command:
            run_property(session, _PROPERTIES[command](), [Inputs([str(path)]) for path in paths], plots=False)
        elif isinstance(settings, MDSettings):
            run_dynamics(session, settings, job.count, RunOptions(log=Path(folder) / "log.csv" if job.logs else None))
        else:
            run_batches(session, settings, DerivedFiles())
    return time.perf_counter() - start, session, workers


def _dynamics(job: Job, structures: list[Atoms], session: Session, wall: float) -> dict[str, Any]:
    assert isinstance(job.settings, MDSettings)
    floor, step = call_seconds(session.potential, structures * job.settings.replicas), session.stopwatch.per_step or 0
    return {"floor_s": floor * job.count, "over_floor": step / floor, "step_ms": 1e3 * step}


def _batches(job: Job, structures: list[Atoms], session: Session, wall: float) -> dict[str, Any]:
    fitting = int(np.searchsorted(np.cumsum([len(atoms) for atoms in structures]), session.potential.batch_atoms))
    text, batch = session.destination.path.read_text(), structures[: min(max(fitting, 1), _FLOOR_STRUCTURES)]
    headers = re.findall(r"^(\d+)\n(?:.* relax_steps=(\d+))?", text, re.MULTILINE)
    # Each step of L-BFGS is one call, and the start is one more.
    calls = [int(steps or 0) + 1 for _, steps in headers]
    atom_calls = sum(int(size) * count for (size, _), count in zip(headers, calls, strict=True))
    floor = atom_calls * call_seconds(session.potential, batch) / sum(map(len, batch))
    row = {"floor_s": floor, "over_floor": wall / floor, "calls": sum(calls) / max(len(calls), 1)}
    return row | {"failed": job.count - len(calls), "converged": text.count(" converged=T") if job.settings else None}


def _property(job: Job, structures: list[Atoms], session: Session, wall: float) -> dict[str, Any]:
    """The floor is at the rate of a full batch of the inputs, whose atoms have as many neighbours as the job's."""
    size = min(session.potential.batch_atoms, _FLOOR_ATOMS) * len(structures) // sum(map(len, structures))
    batch, stopwatch = list(islice(cycle(structures), max(size, 1))), session.stopwatch
    floor = stopwatch.atom_calls * call_seconds(session.potential, batch) / sum(map(len, batch))
    with session.destination.path.open(newline="") as table:
        outcomes = [row["converged"] for row in csv.DictReader(table)]
    row = {"floor_s": floor, "over_floor": wall / floor, "calls": sum(stopwatch.calls) / job.count}
    return row | {"failed": outcomes.count(""), "converged": outcomes.count("True")}


def call_seconds(potential: Potential, structures: list[Atoms]) -> float:
    """Of a force call on a fixed batch, replayed with nothing from the host in between."""
    loop = potential.loop(pack(structures, potential.device), lambda compute: compute(), [])
    loop.run(1)
    count = max(int(_FLOOR_SECONDS[potential.device.type] / seconds(partial(loop.run, 1))), 1)
    return seconds(partial(loop.run, count)) / count


def _peer_seconds(job: Job, structures: list[Atoms], calculator: Any) -> float:
    """The whole job's time, in proportion to that of a sample."""
    assert isinstance(job.settings, RelaxSettings)
    sample, total = [atoms.copy() for atoms in structures[:_PEER_STRUCTURES]], 0.0
    calculator.get_forces(structures[-1])
    for atoms in sample:
        atoms.calc = calculator
        optimizer = FIRE2(UnitCellFilter(atoms) if job.settings.cell else atoms, logfile=None)
        total += seconds(partial(optimizer.run, job.settings.fmax, job.settings.steps))
    return total * job.count / len(sample)
