"""The checks, in the order they are judged.

Each module has `measure`, which sees one calculator and returns plain data; `judge`, which sees all the evidence;
`method`, which says in words what was done; and the `CLAIMS` that fail if the calculator breaks down in it.
Only `nve` saves its progress while it measures.
"""

from tripet.validate.checks import cost, curvature, gradient, nve, profile, relax, scan, single_point

CHECKS = {
    "single-point": single_point,
    "gradient": gradient,
    "scan": scan,
    "curvature": curvature,
    "nve": nve,
    "relax": relax,
    "profile": profile,
    "cost": cost,
}

TIMED = ("cost", "profile")
"""Measured last, one calculator at a time. A profiler slows all that follows it, so it comes at the very end."""
