"""Where a step's time goes, and the most that faster matrix products could gain."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from tripet.validate.candidates import Evaluator
from tripet.validate.checks.dynamics import Dynamics
from tripet.validate.documents import Data
from tripet.validate.findings import Claim, Evidence, Finding, Outcome, Status
from tripet.validate.plan import Plan

CLAIMS = (Claim.SPEED,)

PRODUCTS, OVERHEAD = "matrix products", "launch and host overhead"
_GRAPH = "graph building"
_PARTS = (PRODUCTS, "attention", _GRAPH, "other kernels")
# The first match counts: some attention kernels are built with CUTLASS too.
_PATTERNS = {
    "attention": r"attention|softmax|fmha|flash|^aten::bmm$",
    PRODUCTS: r"^(hopper_|portable_|strided_|tripet::)product|gemm|gemv|nvjet|cutlass"
    r"|^aten::((add)?m[mv]|mkldnn_linear\w*)$|^(mkldnn|onednn|mkl)::\w*linear(_pointwise)?$",
    _GRAPH: r"^(tripet\.graph|survey|search_(every_atom|bins)|fill_bins|find_radii|(count|fill|pair|sum)_edges"
    r"|sum_near_pairs|finish_structures)",
}
_OPERATION = re.compile(r"\w+::\w+|tripet\..+")
"""An operator of any library, such as aten::mm or mkldnn::_linear_pointwise, or a range that tripet labels."""


class Span(NamedTuple):
    """A kernel or an operation, in microseconds."""

    name: str
    start: float
    end: float


def method(plan: Plan) -> str:
    return (
        f"torch.profiler over {plan.settings.profiled_steps} steps of dynamics: kernels on a GPU, operations on a "
        "CPU. Where kernels overlap, the time goes to the one that started first. Where operations nest, it goes to "
        "the first part listed. Time in which nothing runs is overhead. Only tripet labels its graph building. "
        "The bound is the gain if matrix products took no time at all."
    )


def measure(evaluator: Evaluator, plan: Plan) -> Data:
    steps, dynamics = plan.settings.profiled_steps, Dynamics.warmed_up(evaluator, plan.atoms("profile"), plan.settings)
    unprofiled = dynamics.advance(steps)
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if torch.cuda.is_initialized() else [])]
    with profile(activities=activities, acc_events=True) as profiler:
        profiled = dynamics.advance(steps)
    events = profiler.events() or []
    # An annotation is mirrored on the device's timeline, where it would cover the gaps between its kernels.
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    on_gpu = bool(kernels) or str(evaluator.describe()["device"]).startswith("cuda")
    work = kernels if on_gpu else [event for event in events if _OPERATION.fullmatch(event.name)]
    spans = [Span(event.name, event.time_range.start, event.time_range.end) for event in work]
    if on_gpu:
        spans = list(one_at_a_time(spans))  # A kernel that starts early only waits for the one before it.
    # Profiling slows the host but hardly the kernels; a CPU's operations are slowed along with the step.
    return {
        "on_gpu": on_gpu,
        "step_ms": 1000 * (unprofiled if on_gpu else profiled),
        "busy_ms": {part: time / 1000 / steps for part, time in apportion(spans).items()} if spans else None,
    }


def one_at_a_time(spans: Iterable[Span]) -> Iterator[Span]:
    """Trim overlapping spans, so that each begins only when all earlier ones have ended."""
    reached = -math.inf
    for name, start, end in sorted(spans, key=lambda span: span.start):
        if end > reached:
            yield Span(name, max(start, reached), end)
            reached = end


def apportion(spans: Iterable[Span]) -> dict[str, float]:
    """The time in each part, counting no instant twice."""
    parts = [(_part(span.name), span) for span in spans]
    times: dict[str, float] = {}
    for part in _PARTS:
        so_far = one_at_a_time(span for its_part, span in parts if its_part in (*times, part))
        covered = sum(end - start for _, start, end in so_far)
        times[part] = max(0.0, covered - sum(times.values()))
    return times


def _part(name: str) -> str:
    return next((part for part, pattern in _PATTERNS.items() if re.search(pattern, name, re.IGNORECASE)), _PARTS[-1])


def judge(evidence: Evidence) -> Outcome:
    own = evidence.own["profile"]
    if not (busy := own["busy_ms"]):
        note = "not measured: " + ("the profiler saw no kernels" if own["on_gpu"] else "it does not use torch")
        return Outcome([Finding("shares of a step", None, status=Status.NOT_TESTED, note=note)])
    step = own["step_ms"]
    if own["on_gpu"] and "cost" in evidence.own:
        # Taken over more steps, and before any profiler had attached to the process.
        step = 1000 * evidence.own["cost"]["step_seconds"]
    parts = busy | {OVERHEAD: max(0.0, step - sum(busy.values()))}
    step = sum(parts.values())
    findings = [Finding(part, 100 * time / step, "%") for part, time in parts.items() if time or part != _GRAPH]
    if not parts[_GRAPH]:
        findings.append(Finding(_GRAPH, None, status=Status.NOT_TESTED, note="not labelled, so it is in other parts"))
    bound = step / (step - parts[PRODUCTS]) if parts[PRODUCTS] < step else None
    note = "emulated" if evidence.emulated else ""
    findings.append(Finding("bound on the gain from faster products", bound, "×", note=note))
    return Outcome(findings, {"step_ms": step, "parts_ms": parts})
