"""The accuracy gate: errors against fp64, as multiples of those of plain-torch fp32."""

import json
import os
from pathlib import Path

import numpy as np

import tripet
from tripet.engine.potential import open_checkpoint
from tripet.files.reading import read_structure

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


def measure(label, model, frames, precisions, **options):
    """Each precision's errors, and the limits that it breaks. With TRIPET_GATE_LOG set, they are added to that file."""
    checkpoint = open_checkpoint(model)
    exact = tripet.load(checkpoint, precision="fp64").evaluate(frames)
    baseline = pooled_errors(tripet.load(checkpoint, precision="fp32", fused=False).evaluate(frames), exact)
    errors, broken = {"plain fp32": baseline}, {}
    for precision in precisions:
        own = errors[precision] = pooled_errors(
            tripet.load(checkpoint, precision=precision, **options).evaluate(frames), exact
        )
        broken[precision] = {
            name: own[name] / baseline[name] for name in LIMITS if own[name] > LIMITS[name] * baseline[name]
        }
    if "TRIPET_GATE_LOG" in os.environ:
        with Path(os.environ["TRIPET_GATE_LOG"]).open("a") as log:
            print(json.dumps({"case": label, "errors": errors}), file=log)
    return errors, broken


def assert_gate(label, model, frames, precisions=("fp16x3",), **options):
    """One-pass `tf32` must fail, and the others pass."""
    errors, broken = measure(label, model, frames, precisions, **options)
    assert [name for name in precisions if broken[name]] == [name for name in precisions if name == "tf32"], broken
    return errors
