"""Fixed addresses, as a CUDA graph needs them, for a step's inputs on the device and its outputs on the host."""

from itertools import chain

import numpy as np
import torch

from tripet.backends.kernels import transfer
from tripet.structures.output_buffer import COLUMNS, OutputBuffer, structure_rows
from tripet.structures.packing import Batch
from tripet.structures.system import DTYPES, System, shapes_of


class Staging:
    """`system` has room for this many atoms and structures. A call is `put`, `gather`, a step, `publish` and `wait`."""

    def __init__(self, atoms: int, structures: int, device: torch.device) -> None:
        def on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")

        self._device, self._first_atom = device, structure_rows(structures)
        inputs = System(*map(on_host, shapes_of(atoms, structures), DTYPES))
        self.system = System(*(torch.zeros_like(values, device=device) for values in inputs))
        self._batch, self._of_batch = Batch.read(inputs), np.array([*chain(*map(transfer.describe, inputs))])
        self._table = on_host((transfer.TABLE_SIZE,), torch.int64)
        self._rows = on_host((self._first_atom + atoms, COLUMNS), torch.float64)
        self._table_array, self._rows_array = self._table.numpy(), self._rows.numpy()
        self._published = self.system.starts.new_zeros(1)

    def put(self, source: Batch | System) -> object:
        """Set the inputs, and keep what this gives until the step ends. Only a `Batch` gets atoms' rows on the host."""
        table = self._table_array
        if isinstance(source, Batch):
            for place, values in zip(self._batch, source, strict=True):
                place[: len(values)] = values
            self._batch.starts[len(source.starts) :] = source.starts[-1]
            table[:-1], table[-1] = self._of_batch, (self._first_atom + len(source.numbers)) * COLUMNS
            return None
        device = self._device
        tensors = [x if x.device == device and transfer.is_readable(x) else x.to(device, torch.float64) for x in source]
        table[:] = *chain(*map(transfer.describe, tensors)), source.cells.shape[0] * COLUMNS
        return tensors

    def gather(self) -> None:
        transfer.gather(self.system, self._published, self._table)

    def publish(self, buffer: OutputBuffer) -> None:
        transfer.publish(self._rows, buffer.rows, self._published)

    def wait(self) -> np.ndarray:
        """Wait for the step. Gives the output buffer's rows on the host, which are valid until the next step."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return self._rows_array
