"""The accuracy gate: errors against fp64, as multiples of those of plain-torch fp32."""

import json
import os
from pathlib import Path

import numpy as np

import tripet
from tripet.engine.potential import open_checkpoint
from tripet.files.reading.structures import read_structure

LIMITS = {"force_rms": 1.5, "force_max": 2.5, "energies_rms": 5, "stress_rms": 5}


def workload(name, copies=16):
    frames = [read_structure(name) for _ in range(copies)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.02, seed=seed)
    return frames


def pooled_errors(results, exact):
    def pooled(name):
        pairs = [(getattr(a, name), getattr(b, name)) for a, b in zip(results, exact, strict=True)]
        return np.concatenate([np.ravel(a - b) for a, b in pairs if b is not None])

    def rms(name):
        return float(np.sqrt(np.mean(pooled(name) ** 2)))

    largest = float(np.abs(pooled("forces")).max())
    return {
        "force_rms": rms("forces"),
        "force_max": largest,
        "energies_rms": rms("energies"),
        "stress_rms": rms("stress"),
    }


def broken_limits(errors, baseline):
    return {name: errors[name] / baseline[name] for name in LIMITS if errors[name] > LIMITS[name] * baseline[name]}


def exact_and_baseline(checkpoint, frames, reference=None):
    """The fp64 results, and plain fp32's errors. `reference` is a cheaper model with the same function."""
    exact = tripet.load(reference or checkpoint, precision="fp64").evaluate(frames)
    return exact, pooled_errors(tripet.load(checkpoint, precision="fp32", fused=False).evaluate(frames), exact)


def measure(label, model, frames, precisions, reference=None, batch_atoms=None, **options):
    """Each precision's errors, and the limits that it breaks. With TRIPET_GATE_LOG set, they are added to that file."""
    checkpoint = open_checkpoint(model)
    exact, baseline = exact_and_baseline(checkpoint, frames, reference)
    errors, broken = {"plain fp32": baseline}, {}
    for precision in precisions:
        potential = tripet.load(checkpoint, precision=precision, **options)
        if batch_atoms:
            potential.batch_atoms = batch_atoms
        errors[precision] = pooled_errors(potential.evaluate(frames), exact)
        assert not batch_atoms or potential.statistics["parts"] == 1, "parts take smaller tiles than their batch"
        broken[precision] = broken_limits(errors[precision], baseline)
    if "TRIPET_GATE_LOG" in os.environ:
        with Path(os.environ["TRIPET_GATE_LOG"]).open("a") as log:
            print(json.dumps({"case": label, "errors": errors}), file=log)
    return errors, broken


def assert_gate(label, model, frames, precisions=("fp16x3",), **options):
    """One-pass `tf32` must fail, and the others pass."""
    errors, broken = measure(label, model, frames, precisions, **options)
    assert [name for name in precisions if broken[name]] == [name for name in precisions if name == "tf32"], broken
    return errors
