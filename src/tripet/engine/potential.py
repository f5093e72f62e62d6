"""A loaded model: the one entry to the engine."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.checkpoint.hub import DEFAULT_MODEL, locate
from tripet.checkpoint.reader import read_checkpoint
from tripet.engine.core import Core, Product
from tripet.engine.engine import Engine
from tripet.engine.ensembles import Ensembles
from tripet.engine.functionals import warn_of_other_functional
from tripet.engine.heads import DirectHead, Request
from tripet.engine.llpr import Llpr
from tripet.engine.loop import Loop, ReplayedLoop, Step, with_integer_flags
from tripet.engine.memory import GIB
from tripet.engine.options import Options
from tripet.engine.ranks import join_ranks
from tripet.engine.results import Result, collect
from tripet.engine.rotations import RotationalAverage
from tripet.engine.tensors import TensorResults, as_system, structures_of
from tripet.engine.untuned import UntunedElements
from tripet.errors import InputError
from tripet.model.folding import Folding
from tripet.model.network import BACKBONE
from tripet.numerics.selection import select_arithmetic, select_device, supports_kernels
from tripet.numerics.strategy import Arithmetic
from tripet.ops.dispersion import DEFAULT_REACH, Dispersion
from tripet.structures.checks import refuse_too_many_atoms
from tripet.structures.packing import Batch, Structure
from tripet.structures.system import Outputs, System, converted

if TYPE_CHECKING:
    from tripet.engine.first_use import FirstUseCheck

T = TypeVar("T")
Model = str | os.PathLike[str] | Checkpoint

_BATCH_BYTES = {"cpu": GIB // 9, "cuda": 16 * GIB}
"""The memory for one batch's activations. A CPU is fastest near its caches; a GPU needs work to hide its launches."""

_MOST_BATCH_ATOMS = 2**16
"""This limits the batches of a narrow model, whose neighbour lists outweigh its activations."""

_LAST_LAYER_FEATURES = Request(gradients=False, features="energy")


def open_checkpoint(model: Model = DEFAULT_MODEL, version: str | None = None) -> Checkpoint:
    return model if isinstance(model, Checkpoint) else read_checkpoint(locate(model, version))


def load(model: Model = DEFAULT_MODEL, *, version: str | None = None, **options: Any) -> "Potential":
    """Load a checkpoint file, a published model such as "pet-mad-s", or "demo". See `Options` for the rest."""
    settings = Options.of(options)
    settings.check_device()
    return Potential(open_checkpoint(model, version), settings)


class Potential:
    """A model on one device, at one precision. Make one with `tripet.load`."""

    def __init__(self, checkpoint: Checkpoint, options: Options, folding: Folding | None = None) -> None:
        ranks = join_ranks(options.device) if options.distributed else None
        self.checkpoint, self.options, self.untuned = checkpoint, options, UntunedElements(checkpoint)
        self.device = ranks.device if ranks else select_device(options.device)
        self.variant = checkpoint.energy_variant(options.variants or {})
        arithmetic = select_arithmetic(options.precision, options.strategy, self.device)
        self.precision, self.strategy = arithmetic.precision.name, arithmetic.strategy
        self._targets = checkpoint.select_targets(options.variants or {})
        budget = None if options.memory_budget is None else int(options.memory_budget * GIB)
        with torch.inference_mode(False):
            self._request = self._usual_request()
        is_fused = self._is_fused(arithmetic)
        check = self._first_use_check() if is_fused else None
        core = Core(checkpoint, self._targets, arithmetic, is_fused, self.device, folding)
        self._engine = Engine(core, budget, ranks)
        if check:
            self._engine.planner.check_kernels = partial(check.ensure, self._request)
        self.dispersion: str | None = None
        """The functional and the reach, in the words that restart files keep."""
        if options.dispersion is not None:
            self._add_dispersion(options.dispersion, float(options.dispersion_reach or DEFAULT_REACH))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.checkpoint, self.options)

    @cached_property
    def batch_atoms(self) -> int:
        """How many atoms `evaluate` packs into one batch."""
        # This depends only on the settings, so that batches, and with them the bits, do not depend on free memory.
        batch_bytes, budget = _BATCH_BYTES[self.device.type], self.options.memory_budget
        if self.device.type == "cuda":
            batch_bytes = min(batch_bytes, torch.cuda.get_device_properties(self.device).total_memory // 4)
        if budget is not None:
            batch_bytes = min(batch_bytes, int(budget * GIB) // 2)
        footprint, size = self._engine.planner.footprint(self._request), (1, self.checkpoint.hypers.typical_edges)
        return min(_MOST_BATCH_ATOMS, batch_bytes // (footprint.whole.of(*size) + footprint.beside_network.of(*size)))

    @property
    def products(self) -> list[Product]:
        """Each matrix product of the network, with the precision that it runs at."""
        return list(self._engine.core.products)

    @property
    def neighbor_rebuilds(self) -> int:
        """How many steps so far have had to search for neighbours."""
        return self._engine.core.backend.searches

    @property
    def statistics(self) -> dict[str, int]:
        """The last step's number of parts and bytes sent to other ranks, and the CUDA graphs captured so far."""
        planner, replayer = self._engine.planner, self._engine.replayer
        captures = replayer.captures if replayer else 0
        return {"parts": planner.parts, "bytes_exchanged": planner.bytes_exchanged, "captures": captures}

    @cached_property
    def ensembles(self) -> Ensembles:
        run = partial(_single_result, self._engine, self.untuned)
        return Ensembles(self.checkpoint, self._targets, self._engine.core, run)

    def free_memory(self) -> None:
        """Release the GPU memory that is kept between calls, other than the weights. Later calls capture anew."""
        if self._engine.replayer:
            self._engine.replayer.release()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def evaluate(self, structures: Iterable[Atoms]) -> list[Result]:
        """One result per structure, in order. A bad structure raises a `StructureError` that holds its index."""
        if isinstance(structures, Atoms | str | os.PathLike):
            raise InputError("evaluate takes a list of structures: [atoms] for one, ase.io.iread(path) for a file")
        results: list[Result] = []
        for group in self._groups(map(Structure.of, structures), lambda structure: len(structure.numbers)):
            results += self._results(group, len(results))
        return results

    def evaluate_one(self, atoms: Atoms, meanwhile: Callable[[], object] | None = None) -> Result:
        """`meanwhile` is called at least once before it returns, if possible while a GPU is at work."""
        refuse_too_many_atoms(len(atoms))
        return self._results([Structure.of(atoms)], None, meanwhile)[0]

    def last_layer_features(self, structures: Iterable[Atoms]) -> Iterator[tuple[list[Atoms], list[Result]]]:
        """Yield each batch with its energies. The results' `features` are the inputs of the energy's last layer."""
        for group in self._groups(structures, len):
            yield group, self._engine.results([*map(Structure.of, group)], _LAST_LAYER_FEATURES)

    def evaluate_tensors(
        self,
        positions: Tensor,
        numbers: Tensor,
        cells: Tensor,
        pbc: Tensor,
        counts: Tensor,
        charges: Tensor | None = None,
        spins: Tensor | None = None,
    ) -> TensorResults:
        """`evaluate` for B structures laid end to end: `cells` (B, 3, 3) in rows, `pbc` (B, 3), `counts` (B,) atoms.

        Positions and results stay on the device. The host reads only `counts`, and a flag for each structure.
        """
        sizes = tuple(map(int, counts.tolist()))
        whole = as_system(positions, numbers, cells, pbc, sizes, charges, spins, self.device)
        self.untuned.warn_once([numbers])
        pieces, first, first_atom = [], 0, 0
        for group in self._groups(sizes, int):
            system = structures_of(whole, slice(first, first + len(group)), slice(first_atom, first_atom + sum(group)))
            piece, flags = self._on_device(system, TensorResults.copied_from)
            self._engine.refuse_flagged(flags, partial(_structure_in, system), first)
            pieces.append(piece)
            first, first_atom = first + len(group), first_atom + sum(group)
        return TensorResults.joined(pieces)

    def compute(self, system: System) -> Outputs:
        """One step, on tensors on this potential's device. A bad structure is flagged, and the others are computed."""
        outputs, _ = self._on_device(system, _copied)
        return outputs

    def explain(self, system: System, structure: int, flags: int) -> str:
        """Why `compute` gave a structure these flags."""
        return self._engine.explain(_structure_in(system, structure), flags)

    def loop(self, system: System, step: Step, state: Sequence[Tensor]) -> Loop:
        """A loop that repeats `step` on `system`. `state` lists every other tensor that the step changes."""
        compute, replayer = partial(self.compute, system), self._engine.replayer
        if replayer and replayer.can_capture and not self._average:
            guarded = partial(self._engine.guarded, len(system.positions), self._request)
            return ReplayedLoop(step, compute, replayer, system, state, self._request, guarded)
        return Loop(step, compute)

    @cached_property
    def _average(self) -> RotationalAverage | None:
        order, batch_size = self.options.rotational_average_order, self.options.rotational_average_batch_size
        return None if order is None else RotationalAverage(order, batch_size, self.batch_atoms, self.device)

    def _add_dispersion(self, functional: str, reach: float) -> None:
        warn_of_other_functional(self.checkpoint.name, self.variant, functional)
        self._engine.core.add_dispersion(Dispersion.of(functional, reach, self.checkpoint.elements, self.device))
        self.dispersion = f"D3(BJ) for {functional.lower().replace('-', '')} to {reach:g} Å"

    def _usual_request(self) -> Request:
        checkpoint, options, device = self.checkpoint, self.options, self.device
        return Request(
            gradients=len(options.direct_heads) < 2,
            direct={head: DirectHead.of(checkpoint, self._targets, head, device) for head in options.direct_heads},
            whitening=Llpr(checkpoint, self._targets["energy"]).whitening.to(device) if options.uncertainty else None,
            features=BACKBONE if options.features else None,
        )

    def _is_fused(self, arithmetic: Arithmetic) -> bool:
        is_fused = self.options.fused and self.precision != "fp64" and supports_kernels(self.device)
        if self.device.type == "cuda" and not is_fused and not arithmetic.precision.is_native:
            raise InputError(f"precision {self.precision} on a GPU needs the fused kernels; fp32 and fp64 run without")
        return is_fused

    def _first_use_check(self) -> "FirstUseCheck | None":
        from tripet.engine.first_use import FirstUseCheck

        options = replace(self.options, device=self.device, fused=False, distributed=False, memory_budget=None)
        options = replace(options, rotational_average_order=None, rotational_average_batch_size=None)
        card = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "Triton's interpreter"
        settings = replace(options, device=None, variants=None, precision="", strategy=self.strategy)
        plain = partial(_plain_result, self.checkpoint, options)
        return FirstUseCheck(self.checkpoint, self.precision, card, f"{self._targets} {settings}", plain)

    def _results(
        self, group: list[Structure], first: int | None, meanwhile: Callable[[], object] | None = None
    ) -> list[Result]:
        self.untuned.warn_once(structure.numbers for structure in group)
        if not self._average:
            return self._engine.results(group, self._request, first, meanwhile)
        batch = Batch.of(group)
        outputs = self.compute(batch.to(self.device)).mapped(lambda values: values.numpy(force=True))
        self._engine.refuse_flagged(outputs.flags, group.__getitem__, first)
        if meanwhile:
            meanwhile()
        return collect(outputs, batch.starts)

    def _on_device(self, system: System, take: Callable[[Outputs], T]) -> tuple[T, np.ndarray]:
        engine, request = self._engine, self._request
        if not self._average:
            return engine.on_device(system, request, take)
        with torch.no_grad():
            outputs = self._average(
                lambda turned: engine.on_device(turned, request, _copied)[0], converted(system, self.device)
            )
        return take(outputs), outputs.flags.numpy(force=True)

    def _groups(self, structures: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
        group: list[T] = []
        atoms = 0
        for index, structure in enumerate(structures):
            size = max(1, size_of(structure))
            refuse_too_many_atoms(size, index)
            if group and atoms + size > self.batch_atoms:
                yield group
                group, atoms = [], 0
            group.append(structure)
            atoms += size
        if group:
            yield group


def _copied(outputs: Outputs) -> Outputs:
    return with_integer_flags(outputs.mapped(lambda values: values.clone(memory_format=torch.contiguous_format)))


def _structure_in(system: System, index: int) -> Structure:
    return Batch.read(converted(system, torch.device("cpu"))).structure(index)


def _single_result(engine: Engine, untuned: UntunedElements, atoms: Atoms, request: Request) -> Result:
    untuned.warn_once([atoms.numbers])
    return engine.results([Structure.of(atoms)], request)[0]


def _plain_result(checkpoint: Checkpoint, options: Options, precision: str, atoms: Atoms) -> Result:
    options, folding = replace(options, precision=precision), None
    if precision == "fp64":
        # A GPU would take seconds to load all of torch's kernels for this, and a CPU as long to fold a large model.
        options, folding = replace(options, device="cpu"), Folding(select_device(options.device))
    # The user's potential gives these warnings too. Autograd's threads would take a second cuBLAS workspace.
    with warnings.catch_warnings(action="ignore"), torch.autograd.set_multithreading_enabled(False):
        return Potential(checkpoint, options, folding).evaluate_one(atoms)
