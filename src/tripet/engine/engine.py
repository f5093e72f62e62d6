"""Take a batch from the host, or a system on the device, through one step by the quickest route."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tripet.engine.core import Core
from tripet.engine.heads import Request
from tripet.engine.memory import GIB
from tripet.engine.planning import Planner
from tripet.engine.ranks import Ranks
from tripet.engine.results import Result, collect
from tripet.errors import OutOfMemoryError, StructureError
from tripet.host_memory import is_allocation_failure
from tripet.structures.output_buffer import ENERGY, FLAGS, FORCE, STRESS, UNCERTAINTY, VOLUME, OutputBuffer
from tripet.structures.packing import Batch, Structure
from tripet.structures.system import Outputs, System, converted

if TYPE_CHECKING:
    from tripet.engine.replay import Replayer

T = TypeVar("T")


class Engine:
    def __init__(self, core: Core, budget: int | None, ranks: Ranks | None) -> None:
        self.core, self.planner = core, Planner(core, budget, ranks)
        self.replayer: Replayer | None = None
        if core.is_fused:
            from tripet.engine import replay

            self.replayer = replay.Replayer(self.planner)
        else:
            self._neighbors = core.backend.neighbor_list(core.reach, 0, 0)

    def results(
        self,
        structures: list[Structure],
        request: Request,
        first: int | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> list[Result]:
        """`first` is the first structure's index, for errors. `meanwhile` is called once the step is under way."""

        def take(buffer: OutputBuffer) -> OutputBuffer:
            if meanwhile:
                meanwhile()
            return buffer

        batch = Batch.of(structures)
        buffer, rows = self._compute(batch, request, take)
        features = None if buffer.features is None else buffer.features[: len(batch.positions)].numpy(force=True)
        outputs = outputs_for(batch, request, OutputBuffer(rows, buffer.structures, features))  # type: ignore[arg-type]
        self.refuse_flagged(outputs.flags, structures.__getitem__, first)
        return collect(outputs, batch.starts)

    def on_device(self, system: System, request: Request, take: Callable[[Outputs], T]) -> tuple[T, np.ndarray]:
        """Run a step. Gives what `take` copies from the outputs while it runs, and the flags on the host."""
        taken, rows = self._compute(system, request, lambda buffer: take(outputs_for(system, request, buffer)))
        return taken, rows[: len(system.cells), FLAGS]

    def explain(self, structure: Structure, flags: int) -> str:
        radius = self.core.backend.search_radius(self.core.reach, len(structure.numbers))
        return self.core.checker.explain(structure, flags, radius)

    def refuse_flagged(self, flags: Any, structure: Callable[[int], Structure], first: int | None) -> None:
        """Raise for the first flagged structure of a batch, which begins at `first` in the caller's list."""
        if np.count_nonzero(flags):
            index = int(np.flatnonzero(flags)[0])
            reason = self.explain(structure(index), int(flags[index]))
            raise StructureError(reason, None if first is None else first + index)

    def guarded(self, atoms: int, request: Request, work: Callable[[], T]) -> T:
        """Call `work`, and stay usable whatever it raises. A failure to allocate becomes an `OutOfMemoryError`."""
        try:
            return work()
        except BaseException as error:
            if self.replayer:
                self.replayer.release()
            if isinstance(error, OutOfMemoryError) or not is_allocation_failure(error):
                raise
        # The error is raised outside the handler, so that the failed step's tensors are freed.
        core, stored = self.core, self.planner.footprint(request).between_stages
        need = stored.of(atoms, atoms * core.hypers.typical_edges) + core.weight_bytes
        raise OutOfMemoryError(f"out of memory on {core.device}: {atoms:,} atoms need {need / GIB:.3g} GiB or more")

    def _compute(
        self, source: Batch | System, request: Request, take: Callable[[OutputBuffer], T]
    ) -> tuple[T, np.ndarray]:
        def work() -> tuple[T, np.ndarray]:
            if self.replayer:
                return self.replayer.compute(source, request, take)
            with self.core.backend.running():
                device = self.core.device
                system = source.to(device) if isinstance(source, Batch) else converted(source, device)
                buffer = self.planner.compute(system, self._neighbors, request)
            return take(buffer), buffer.rows.numpy(force=True)

        return self.guarded(source.positions.shape[0], request, work)


def outputs_for(system: Batch | System, request: Request, buffer: OutputBuffer) -> Outputs:
    """Views of the buffer's tensors or arrays, cut to the system's size. The flags are still float64."""
    atoms, first, has_uncertainty = len(system.positions), buffer.structures, request.whitening is not None
    per_structure, per_atom = buffer.rows[: len(system.cells)], buffer.rows[first : first + atoms]
    return Outputs(
        flags=per_structure[:, FLAGS],
        energy=per_structure[:, ENERGY],
        stress=per_structure[:, STRESS],
        volumes=per_structure[:, VOLUME],
        energies=per_atom[:, ENERGY],
        forces=per_atom[:, FORCE],
        stresses=per_atom[:, STRESS],
        uncertainty=per_structure[:, UNCERTAINTY] if has_uncertainty else None,
        uncertainties=per_atom[:, UNCERTAINTY] if has_uncertainty else None,
        features=None if buffer.features is None else buffer.features[:atoms],
    )
