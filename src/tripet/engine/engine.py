"""Take a batch from the host, or a system on the device, through one step by the quickest route."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch

from tripet.backends.cpu.backend import CpuBackend
from tripet.backends.plain.backend import PlainBackend
from tripet.checkpoint.contents import Checkpoint
from tripet.engine.core import Core
from tripet.engine.heads import Request
from tripet.engine.memory import GIB
from tripet.engine.planning import Planner
from tripet.engine.ranks import Ranks
from tripet.engine.results import Result, collect
from tripet.errors import OutOfMemoryError, StructureError
from tripet.host_memory import is_allocation_failure, reuse_freed_memory
from tripet.model.folding import Folding
from tripet.numerics.strategy import Arithmetic
from tripet.ops.protocol import Backend
from tripet.structures.checks import Checker
from tripet.structures.output_buffer import FLAGS, OutputBuffer, outputs_of
from tripet.structures.packing import Batch, Structure
from tripet.structures.system import Outputs, System, converted

if TYPE_CHECKING:
    from tripet.engine.replay import Replayer

T = TypeVar("T")


class Engine:
    def __init__(
        self,
        checkpoint: Checkpoint,
        targets: Mapping[str, str],
        arithmetic: Arithmetic,
        is_fused: bool,
        device: torch.device,
        budget: int | None,
        ranks: Ranks | None,
        folding: Folding | None = None,
    ) -> None:
        hypers, folding = checkpoint.hypers, folding or Folding()
        self._checker, self.device = Checker(checkpoint.elements, hypers), device
        if (folding.device or device).type == "cpu":
            reuse_freed_memory()
        is_cpu_fp32 = device.type == "cpu" and arithmetic.precision.name == "fp32" and not folding.trainable
        backend_type: Callable[..., Backend[Any]] = CpuBackend if is_cpu_fp32 else PlainBackend
        if is_fused:
            from tripet.backends.kernels.backend import FusedBackend as backend_type  # type: ignore[no-redef]
        backend = backend_type(self._checker, hypers, arithmetic.for_attention(hypers.head_width), device)
        with backend.running():
            self.core = Core(checkpoint, targets, arithmetic, backend, device, folding)
        self.planner = Planner(self.core, budget, ranks)
        self.replayer: Replayer | None = None
        if is_fused:
            from tripet.engine import replay

            self.replayer = replay.Replayer(self.planner)
        else:
            self._neighbors = backend.neighbor_list(self.core.reach, 0, 0)

    def results(
        self,
        structures: list[Structure],
        request: Request,
        first: int | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> list[Result]:
        """`first` is where they begin in the caller's list. `meanwhile` is called once the step is under way."""

        def take(buffer: OutputBuffer) -> OutputBuffer:
            if meanwhile:
                meanwhile()
            return buffer

        batch = Batch.of(structures)
        buffer, rows = self._compute(batch, request, take)
        features = None if buffer.features is None else buffer.features[: len(batch.positions)].numpy(force=True)
        outputs = outputs_of(
            rows[: len(structures)], rows[buffer.structures :], features, request.whitening is not None
        )
        self.refuse_flagged(outputs.flags, structures.__getitem__, first)
        return collect(outputs, batch.starts)

    def on_device(self, system: System, request: Request, take: Callable[[Outputs], T]) -> tuple[T, np.ndarray]:
        """What `take` copies from the outputs while the step runs, and the flags on the host."""
        taken, rows = self._compute(system, request, lambda buffer: take(outputs_for(system, request, buffer)))
        return taken, rows[: len(system.cells), FLAGS]

    def explain(self, structure: Structure, flags: int) -> str:
        radius = self.core.backend.search_radius(self.core.reach, len(structure.numbers))
        return self._checker.explain(structure, flags, radius)

    def refuse_flagged(self, flags: Any, structure: Callable[[int], Structure], first: int | None) -> None:
        """Raise for the first flagged structure of a batch, which begins at `first` in the caller's list."""
        if np.count_nonzero(flags):
            index = int(np.flatnonzero(flags)[0])
            raise StructureError(
                self.explain(structure(index), int(flags[index])), None if first is None else first + index
            )

    def guarded(self, atoms: int, request: Request, work: Callable[[], T]) -> T:
        """Whatever `work` raises, the engine stays usable. A failure to allocate becomes an `OutOfMemoryError`."""
        try:
            return work()
        except BaseException as error:
            if self.replayer:
                self.replayer.release()
            if isinstance(error, OutOfMemoryError) or not is_allocation_failure(error):
                raise
        # Raising outside the handler lets go of the failed step's tensors.
        edges, planner = atoms * self.core.hypers.typical_edges, self.planner
        need = planner.footprint(request).between_stages.of(atoms, edges) + self.core.weight_bytes
        raise OutOfMemoryError(f"out of memory on {self.device}: {atoms:,} atoms need {need / GIB:.3g} GiB or more")

    def _compute(
        self, source: Batch | System, request: Request, take: Callable[[OutputBuffer], T]
    ) -> tuple[T, np.ndarray]:
        def work() -> tuple[T, np.ndarray]:
            if self.replayer:
                return self.replayer.compute(source, request, take)
            with self.core.backend.running():
                system = source.to(self.device) if isinstance(source, Batch) else converted(source, self.device)
                buffer = self.planner.compute(system, self._neighbors, request)
            return take(buffer), buffer.rows.numpy(force=True)

        return self.guarded(source.positions.shape[0], request, work)


def outputs_for(system: System, request: Request, buffer: OutputBuffer) -> Outputs:
    """Views, without the room that the readings have to spare."""
    atoms, first = len(system.positions), buffer.structures
    features = None if buffer.features is None else buffer.features[:atoms]
    rows = buffer.rows[: len(system.cells)], buffer.rows[first : first + atoms]
    return outputs_of(*rows, features, request.whitening is not None)
