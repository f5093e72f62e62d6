"""Take steps of training. With the kernels, a whole step is one replayed graph that never reads the device.

A step that outgrows its room, or whose loss is not finite, changes nothing and does not count. The host finds that out
after a stretch of steps, makes room, and goes on from there.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from scipy.spatial.transform import Rotation
from torch import Tensor

from tripet.checkpoint.contents import Checkpoint
from tripet.engine.capture import GraphPool
from tripet.engine.heads import Request
from tripet.engine.memory import GIB
from tripet.engine.options import Options
from tripet.engine.potential import Potential
from tripet.engine.ranks import join_ranks
from tripet.errors import InputError
from tripet.model.folding import Folding
from tripet.numerics.torch_state import exact_arithmetic
from tripet.structures.capacities import atom_capacity
from tripet.structures.system import Flag
from tripet.structures.voigt import to_voigt
from tripet.training.dataset import Dataset, DeviceDataset
from tripet.training.gradient import Room, add_gradient
from tripet.training.loss import Loss
from tripet.training.parameters import Parameters
from tripet.training.settings import TrainingSettings

_WARM_UP = 0.01
"""The share of the steps over which the rate rises from zero. It then falls to zero along a cosine."""

_LARGEST_NORM = 1.0
"""A longer gradient is shortened to it."""

_PIECE_BYTES = {"cpu": 2 * GIB, "cuda": 9 * GIB}

_OVER_A_FORCE_CALL = 3.5
"""A piece's memory: two copies of each structure, whose layers also keep their inputs."""

_HEADROOM = 1.1
_LONGEST_STRETCH = 32


class Trainer:
    """It takes the checkpoint's scales and atomic energies as given. With ranks, each takes a share of every batch."""

    def __init__(self, checkpoint: Checkpoint, options: Options, data: Dataset, settings: TrainingSettings) -> None:
        self._ranks = ranks = join_ranks(options.device) if options.distributed else None
        own = {name: getattr(options, name) for name in ("variants", "precision", "strategy", "fused", "memory_budget")}
        options = Options(**own, device=ranks.device if ranks else options.device)
        self._potential = Potential(replace(checkpoint, tuning=None), options, Folding(trainable=True))
        self._engine, self._settings, device = self._potential._engine, settings, self._potential.device
        has_labels = {
            "energy": True,
            "forces": settings.forces_weight and np.isfinite(data.forces).any(),
            "stress": settings.stress_weight and np.isfinite(data.stresses[data.batch.periodic.all(1)]).any(),
        }
        targets = {
            head: name for head, name in checkpoint.select_targets(options.variants or {}).items() if has_labels[head]
        }
        self.heads, self._sizes = tuple(targets), np.append(np.diff(data.batch.starts), 0)
        self.step, self.steps_per_epoch = 0, math.ceil(len(data.energies) / settings.batch_size)
        with self._running():
            self._data, self._loss = DeviceDataset(data, device), Loss(checkpoint, targets, settings, device)
            self._parameters = Parameters(
                checkpoint, targets.values(), settings, device, self._engine.core.backend.dtype
            )
            self._allocate()
            self._plan_epoch()
            self._start()

    def run(self, steps: int) -> float:
        """Gives their mean loss."""
        with self._running():
            self._loss_sum.zero_()
            self._engine.guarded(2 * self._atoms, Request(), lambda: self._run_until(self.step + steps))
        return self._loss_sum.item() / max(steps, 1)

    def predict(self, data: Dataset) -> Dataset:
        """The current weights' answers. A structure without a volume has a stress of zero."""
        with self._running(), torch.no_grad():
            self._engine.core.refresh(self._parameters.weights(self._parameters.vector))
        positions, numbers, cells, periodic, starts, charges, spins = map(torch.from_numpy, data.batch)
        results = self._potential.evaluate_tensors(positions, numbers, cells, periodic, starts.diff(), charges, spins)
        answers = results.energy, results.forces, to_voigt(results.stress)
        return Dataset(data.batch, *(values.numpy(force=True) for values in answers))

    def weights(self) -> dict[str, Tensor]:
        """All of the checkpoint's, with LoRA merged. Later steps do not change them."""
        with self._running(), torch.no_grad():
            return self._parameters.weights(self._parameters.vector.clone())

    def state(self) -> dict[str, Tensor]:
        """Later steps change these tensors."""
        vector = self._parameters.vector
        adam = {f"adam_{name}": values for name, values in self._optimizer.state[vector].items()}
        return {"parameters": vector, "step": self._counter, "atom_room": torch.tensor(self._atoms), **adam}

    def load_state(self, state: dict[str, Tensor]) -> None:
        with self._running():
            for name, values in self.state().items():
                values.copy_(state[name])
            self.step, self._epoch = int(state["step"]), -1
            self._make_room(int(state["atom_room"]))

    @contextmanager
    def _running(self) -> Iterator[None]:
        # On autograd's own threads, a backward pass would not see a rehearsal's settings, nor be any faster.
        backend, device = self._engine.core.backend, self._potential.device
        with backend.running(), exact_arithmetic(device), torch.autograd.set_multithreading_enabled(False):
            yield

    def _allocate(self) -> None:
        vector, device, ranks = self._parameters.vector, self._potential.device, self._ranks.size if self._ranks else 1
        batch_size = min(self._settings.batch_size, len(self._sizes) - 1)
        pieces = self._pieces_of(batch_size / ranks)
        # For each step of an epoch, rank and piece: the structures, and their rotations.
        shape = self.steps_per_epoch, ranks, pieces, math.ceil(batch_size / (ranks * pieces))
        self._indices = torch.zeros(shape, dtype=torch.int64, device=device)
        self._rotations = torch.zeros((*shape, 3, 3), dtype=torch.float64, device=device)
        self._counter, self._loss_sum = self._indices.new_zeros(1), self._rotations.new_zeros(())
        self._outcome = self._rotations.new_full((3,), torch.nan)
        """The last step's loss, and how many of its structures overflowed, or were flagged for another reason."""
        vector.grad, self._rate = torch.zeros_like(vector), torch.zeros((), dtype=torch.float32, device=device)
        self._optimizer = torch.optim.Adam([vector], self._rate, fused=True, capturable=device.type == "cuda")
        self._pool = GraphPool(device) if self._engine.replayer and self._engine.replayer.can_capture else None
        self._epoch, self._atoms, self._stretch = -1, 0, 1

    def _pieces_of(self, structures: float) -> int:
        """From the settings alone, so that the bits do not depend on what else is running."""
        device, budget = self._potential.device, self._potential.options.memory_budget
        room = min(_PIECE_BYTES[device.type], budget * GIB / 2 if budget else math.inf)
        if device.type == "cuda":
            room = min(room, torch.cuda.get_device_properties(device).total_memory / 3)
        per_atom = self._engine.planner.footprint(Request()).whole.of(1, self._engine.core.hypers.typical_edges)
        need = _OVER_A_FORCE_CALL * per_atom * structures * self._sizes[:-1].mean()
        return math.ceil(min(need / room, structures))

    def _plan_epoch(self) -> None:
        """The order and the rotations follow from the seed and the epoch, so resuming needs no generator's state."""
        if (epoch := self.step // self.steps_per_epoch) == self._epoch:
            return
        (steps, *groups, places), count = self._indices.shape, len(self._sizes) - 1
        random, batch_size = np.random.default_rng([self._settings.seed, epoch]), min(self._settings.batch_size, count)
        signs = random.choice([-1.0, 1.0], (count + 1, 1, 1))
        rotations = signs * Rotation.random(count + 1, rng=random).as_matrix()
        indices = np.full((steps, places * math.prod(groups)), count)
        order = np.append(random.permutation(count), [count] * (steps * batch_size - count))
        indices[:, :batch_size] = order.reshape(steps, batch_size)
        # Dealt out in turn, so that a short batch is shared evenly too.
        indices = np.moveaxis(indices.reshape(steps, places, *groups), 1, -1)
        self._indices.copy_(torch.from_numpy(indices))
        self._rotations.copy_(torch.from_numpy(rotations[indices]))
        self._epoch, atoms = epoch, self._sizes[indices].sum(-1).max()
        if atoms > self._atoms:
            self._make_room(atom_capacity(int(min(_HEADROOM * atoms, places * self._sizes.max()))))

    def _make_room(self, atoms: int) -> None:
        core, structures = self._engine.core, self._indices.shape[-1]
        own, copies = (core.backend.neighbor_list(core.reach, k * atoms, k * structures) for k in (1, 2))
        self._atoms, self._room = atoms, Room(own, copies, edges=16)
        self._replays: list[Callable[[], None]] = []

    def _start(self) -> None:
        """Make the optimiser's state, compile the kernels in parallel, and check them on the base's weights."""
        planner = self._engine.planner
        with warnings.catch_warnings(action="ignore"):  # torch warns of a capturable step that is not captured.
            self._update()  # It is skipped, since there is no loss yet.
        if self._pool:
            from tripet.backends.kernels.launch import rehearsal

            with self._pool.on_stream(), rehearsal():
                self._find_gradient()
        with torch.no_grad():
            self._engine.core.refresh(self._parameters.weights(self._parameters.vector))
        planner.check_kernels(planner, self._atoms, False)
        planner.check_kernels = lambda *_: None

    def _run_until(self, last: int) -> None:
        while self.step < last:
            self._plan_epoch()
            self._replays = self._replays or self._captured()
            steps = min(last - self.step, self.steps_per_epoch - self.step % self.steps_per_epoch, self._stretch)
            for _ in range(steps):
                for replay in self._replays:
                    replay()
            wanted, self.step = self.step + steps, int(self._counter)
            self._stretch = min(2 * self._stretch, _LONGEST_STRETCH) if self._pool and self.step == wanted else 1
            if self.step < wanted:
                self._recover()

    def _recover(self) -> None:
        if not self._outcome[1]:
            raise InputError(
                f"the loss or its gradient is not finite at step {self.step + 1}; "
                "lower the learning rate, or look for a wrong label or for atoms that nearly coincide"
            )
        self._replays = []

    def _captured(self) -> list[Callable[[], None]]:
        """What takes a step, once there is room for the next one's pairs and edges."""
        room, planner, ranks = self._room, self._engine.planner, self._ranks
        if self._engine.replayer:
            room.copies.grow()
            edges = room.copies.edge_demand / 2  # type: ignore[attr-defined]
            for indices, rotations in zip(*self._own_pieces(), strict=True):
                system, _ = self._data.take(indices, rotations, self._atoms)
                count = planner.fitted_pairs(system, room.own).count_edges()
                edges = max(edges, count * min(self._atoms / max(int(system.starts[-1]), 1), 1.5))
            room.edges = max(room.edges, 16 * math.ceil(_HEADROOM * edges / 16))
            room.copies.match(room.own)  # type: ignore[attr-defined]
        stages = [self._find_gradient, self._update]
        if pool := self._pool:
            pool.start_afresh()
            whole = stages if ranks else [self._whole_step]
            stages = [pool.capture(stage, 0).replay for stage in whole]
        return [stages[0], self._add_up, stages[1]] if ranks else stages

    def _whole_step(self) -> None:
        self._find_gradient()
        self._update()

    def _batch(self, plan: Tensor) -> Tensor:
        return plan.index_select(0, self._counter % self.steps_per_epoch)[0]

    def _own_pieces(self) -> tuple[Tensor, Tensor]:
        rank = self._ranks.rank if self._ranks else 0
        return self._batch(self._indices)[rank], self._batch(self._rotations)[rank]

    def _find_gradient(self) -> None:
        core, vector = self._engine.core, self._parameters.vector
        # A new leaf each time, since autograd ties a leaf to the stream on which it was first used.
        leaf = vector.detach().requires_grad_()
        leaf.grad = vector.grad.zero_()  # type: ignore[union-attr]
        with torch.enable_grad():
            core.refresh(self._parameters.weights(leaf))
        counts = self._data.label_counts[self._batch(self._indices).flatten()].sum(0)
        self._outcome.zero_()
        for indices, rotations in zip(*self._own_pieces(), strict=True):
            system, labels = self._data.take(indices, rotations, self._atoms)
            loss, flags = add_gradient(core, self._room, system, labels, self._loss, counts)
            self._outcome += torch.stack([loss, (flags == Flag.OVERFLOW).sum(), (flags != 0).sum()])

    def _add_up(self) -> None:
        assert self._ranks
        for values in (self._parameters.vector.grad, self._outcome):
            sent = values.to(self._ranks.wire)  # type: ignore[union-attr]
            dist.all_reduce(sent)
            values.copy_(sent)  # type: ignore[union-attr]

    @torch.no_grad()
    def _update(self) -> None:
        total, optimizer = self._settings.epochs * self.steps_per_epoch, self._optimizer
        step, warm_up = self._counter[0].double(), max(1, int(_WARM_UP * total))
        fall = (1 + torch.cos(math.pi * ((step - warm_up) / max(1, total - warm_up)).clamp(0, 1))) / 2
        self._rate.copy_(self._settings.learning_rate * fall * ((step + 1) / warm_up).clamp(max=1))
        norm, (loss, _, flagged) = torch.linalg.vector_norm(self._parameters.vector.grad), self._outcome
        is_sound = (norm + loss).isfinite() & (flagged == 0)
        # These two are how torch's gradient scaler tells a fused optimiser to divide the gradient, or to skip a step.
        vars(optimizer).update(grad_scale=(norm / _LARGEST_NORM).clamp(min=1).float(), found_inf=(~is_sound).float())
        optimizer.step()
        self._counter += is_sound
        self._loss_sum += torch.where(is_sound, loss, 0)
