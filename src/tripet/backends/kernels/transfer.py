"""Bring a step's inputs to their fixed places, and its outputs to the host.

These are kernels, so a CUDA graph holds them, and a call is one launch. They learn where their data is from a table in
pinned host memory, which a GPU can read and write directly. A copy made by torch would take a launch of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tripet.backends.kernels.launch import ceil_div, launch
from tripet.structures.system import System

_FIELDS = tl.constexpr(len(System._fields))
_KINDS = {torch.float64: 0, torch.float32: 1, torch.int64: 2, torch.int32: 3, torch.bool: 4}
_BLOCK = tl.constexpr(1024)

_ADDRESS, _KIND, _LENGTH, _STRIDES, _ROW = map(tl.constexpr, (0, 1, 2, 3, 6))
TABLE_SIZE = _FIELDS.value * _ROW.value + 1
"""The table has a row from `describe` for each of a system's tensors, and then the number of values to `publish`."""


def is_readable(values: Tensor) -> bool:
    return values.dtype in _KINDS


def describe(values: Tensor) -> tuple[int, ...]:
    return (values.data_ptr(), _KINDS[values.dtype], values.shape[0], *values.stride(), 0, 0)[: _ROW.value]


def gather(system: System, published: Tensor, table: Tensor) -> None:
    """Copy the inputs into `system`. Each tensor's last row fills its spare ones, so spare structures are empty."""
    blocks = ceil_div(max(values.numel() for values in system), _BLOCK.value)
    launch(gather_inputs, blocks * _FIELDS.value, system, published, table, len(system.numbers), len(system.cells))


def publish(on_host: Tensor, rows: Tensor, published: Tensor) -> None:
    launch(publish_outputs, ceil_div(rows.numel(), _BLOCK.value), on_host, rows, published)


@triton.jit(do_not_specialize=["atoms", "structures"])
def gather_inputs(system, published, table, atoms, structures):
    field, first = tl.program_id(0) % _FIELDS, tl.program_id(0) // _FIELDS * _BLOCK
    row = table + field * _ROW
    if field == 0:
        _gather(system.positions, row, first, atoms, 3, 1)
    elif field == 1:
        _gather(system.numbers, row, first, atoms, 1, 1)
    elif field == 2:
        _gather(system.cells, row, first, structures, 3, 3)
    elif field == 3:
        _gather(system.periodic, row, first, structures, 3, 1)
    elif field == 4:
        _gather(system.starts, row, first, structures + 1, 1, 1)
    elif field == 5:
        _gather(system.charges, row, first, structures, 1, 1)
    else:
        _gather(system.spins, row, first, structures, 1, 1)
    if tl.program_id(0) == 0:
        tl.store(published, tl.load(table + _FIELDS * _ROW))


@triton.jit
def publish_outputs(on_host, rows, published):
    places = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    live = places < tl.load(published)
    tl.store(on_host + places, tl.load(rows + places, live), live)


@triton.jit
def _gather(out, row, first, room, SECOND: tl.constexpr, THIRD: tl.constexpr):
    """`out` has the shape (room, SECOND, THIRD)."""
    if first < room * SECOND * THIRD:
        address, kind, length = tl.load(row + _ADDRESS), tl.load(row + _KIND), tl.load(row + _LENGTH)
        places = first + tl.arange(0, _BLOCK)
        at = tl.minimum(places // (SECOND * THIRD), length - 1) * tl.load(row + _STRIDES)
        at += places // THIRD % SECOND * tl.load(row + _STRIDES + 1) + places % THIRD * tl.load(row + _STRIDES + 2)
        live = places < tl.where(length > 0, room * SECOND * THIRD, 0)
        if kind == 0:
            values = _read(address, at, live, tl.float64)
        elif kind == 1:
            values = _read(address, at, live, tl.float32)
        elif kind == 2:
            values = _read(address, at, live, tl.int64)
        elif kind == 3:
            values = _read(address, at, live, tl.int32)
        else:
            values = _read(address, at, live, tl.uint8)
        if out.dtype.element_ty == tl.int1:
            tl.store(out + places, values != 0, live)
        else:
            tl.store(out + places, values, live)


@triton.jit
def _read(address, at, live, TYPE: tl.constexpr):
    return tl.load(address.to(tl.pointer_type(TYPE)) + at, live, 0).to(tl.float64)
