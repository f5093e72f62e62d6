"""D3's three sums over pairs; see `tripet.ops.dispersion` for the formulas.

A pair's arithmetic is FP32, as is a lane's sum of a few hundred forces. All other sums are float64. An atom meets each
of its pairs itself, and takes the whole force and half of the energy and the virial.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tripet.backends.kernels.dispersion.tiles import LANES, RECORD, TILE, load_record, make_tiles
from tripet.backends.kernels.dispersion.walk import ENTRY, QUEUE, add_subtotals, own_slots, sum_subtotals, walk
from tripet.backends.kernels.geometry.pairs import FusedPairs
from tripet.backends.kernels.launch import ceil_div, launch
from tripet.backends.kernels.primitives import INTERPRETED
from tripet.ops import dispersion
from tripet.ops.domain import Domain
from tripet.structures import output_buffer

_STEEPNESS, _SHARPNESS = tl.constexpr(dispersion.STEEPNESS), tl.constexpr(dispersion.SHARPNESS)
_BINARY_STEEPNESS = tl.constexpr(dispersion.STEEPNESS * math.log2(math.e))
_REFERENCES = tl.constexpr(7)
_ELEMENT_LANES = tl.constexpr(128)
_COLUMNS, _FIRST_STRESS = tl.constexpr(output_buffer.COLUMNS), tl.constexpr(output_buffer.STRESS.start)
_BY_COUNT = tl.constexpr(output_buffer.STRESS.stop)
"""A walk's sums are an atom's energy, force and virial, and then dE/dCN at this index."""

_SUMS = tl.constexpr(_BY_COUNT + 1)
_SLOTS = tl.constexpr(16)
"""The slots that one program takes in the kernels that run between the walks."""


class ReferenceWeights(NamedTuple):
    """Arrays by slot, in FP32. A kind is an element's index among the elements that the system has."""

    weights: Any
    """Two records: the references' weights, and their slopes by the coordination number."""
    kinds: Any
    kind_count: Any
    partners: Any
    """A record for each kind: C6 between this atom and each of the kind's references, and then q."""


@dataclass(frozen=True)
class FusedDispersion:
    """D3 as a `FarTerm`."""

    constants: dispersion.Dispersion

    @property
    def bytes_per_atom(self) -> int:
        """This counts the queue, the partners and the subtotals, and a little for the rest."""
        words = QUEUE.value * ENTRY.value + len(self.constants.radii) * RECORD.value
        return 4 * words + 8 * TILE.value * (_SUMS.value + 2) + 256

    def add_to(self, per_atom: Tensor, pairs: FusedPairs, domain: Domain | None) -> None:
        constants, atoms, rows = self.constants, len(per_atom), pairs.listed.element_rows
        tiles = make_tiles(pairs, constants.radii, domain)
        queues, is_present = rows.new_empty(atoms, QUEUE.value, ENTRY.value), rows.new_zeros(_ELEMENT_LANES.value)
        counts, subtotals = per_atom.new_zeros(atoms, TILE.value), per_atom.new_zeros(atoms, TILE.value, _SUMS.value)
        launch(count_neighbors, atoms, counts, is_present, tiles, queues, constants.counting_reach, rows)
        if domain:
            domain.add_up(counts)

        slots, elements, floats = len(tiles.records), len(constants.radii), tiles.records.new_empty
        weighed = ReferenceWeights(
            weights=floats(atoms, 2, RECORD.value),
            kinds=rows.new_empty(atoms),
            kind_count=rows.new_empty(1),
            partners=floats(slots, elements, RECORD.value),
        )
        groups, tables = ceil_div(slots, _SLOTS.value), (constants.reference_counts, constants.c6, constants.q)
        launch(weigh_references, groups, weighed, tiles, counts, is_present, rows, *tables, elements, atoms)
        launch(sum_pairs, atoms, subtotals, tiles, queues, constants.pair_reach, weighed, constants.damping)
        by_count = subtotals[:, :, _BY_COUNT.value].contiguous()
        if domain:
            domain.add_up(by_count)

        launch(note_count_gradients, groups, tiles, by_count, atoms, num_warps=1)
        launch(sum_counting_forces, atoms, subtotals, tiles, queues, constants.counting_reach)
        launch(add_dispersion, groups, per_atom, tiles, subtotals, atoms)


@triton.jit
def count_neighbors(counts, is_present, tiles, queues, reach, element_rows):
    """Sum each atom's coordination number, and mark the elements that the system has."""
    if tl.load(tiles.is_sound + tl.program_id(0)) != 0:
        tl.store(is_present + tl.load(element_rows + tl.program_id(0)), 1)
    if tl.load(tiles.is_own + tl.program_id(0)) != 0:
        radii = tl.load(tiles.records + own_slots(tiles) * RECORD + 3)
        add_subtotals(counts, tiles, walk(tiles, queues, reach, _count, radii, _zeros(1)))


@triton.jit
def _count(sums, radii, pair):
    counted, _ = _counted(radii, pair)
    return (sums[0] + counted * pair.fade,)


@triton.jit
def _counted(radii, pair):
    """A pair's term in the coordination number before the fade, and minus the derivative of its logarithm by r²."""
    inverse = tl.rsqrt(pair.square)
    ratio = (radii + pair.radius) * inverse
    odds = tl.exp2((1 - ratio) * _BINARY_STEEPNESS)
    counted = _reciprocal(1 + odds)
    return counted, odds * counted * ratio * (inverse * inverse) * (_STEEPNESS / 2)


@triton.jit(do_not_specialize=["elements", "atom_room"])
def weigh_references(weighed, tiles, counts, is_present, element_rows, reference_counts, c6, q, elements, atom_room):
    """Find the reference weights. C6 is bilinear in two atoms' weights, so one side is summed here, for each kind."""
    slots, places = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)[:, None], tl.arange(0, RECORD)[None, :]
    is_sound = tl.load(tiles.is_sound + slots, slots < atom_room, 0) != 0
    own = tl.load(element_rows + tl.load(tiles.atoms + slots, is_sound, 0), is_sound, 0)
    is_reference = places < _REFERENCES
    references = tl.load(reference_counts + own * _REFERENCES + places, is_reference, -1.0)
    gaps = sum_subtotals(counts, slots, is_sound, 1) - references
    exponents = tl.where(references < 0, -float("inf"), -gaps * gaps * _SHARPNESS)
    weights = tl.exp(exponents - tl.max(exponents, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    slopes = weights * (2 * _SHARPNESS) * (tl.sum(weights * gaps, 1, keep_dims=True) - gaps)
    tl.store(weighed.weights + 2 * slots * RECORD + places, weights, is_sound)
    tl.store(weighed.weights + (2 * slots + 1) * RECORD + places, slopes, is_sound)

    rows = tl.arange(0, _ELEMENT_LANES)
    present = tl.load(is_present + rows)
    kinds, kind_count = tl.cumsum(present, 0) - present, tl.sum(present, 0)
    tl.store(weighed.kind_count, kind_count)
    tl.store(weighed.kinds + slots, tl.sum(tl.where(rows < own, present, 0), 1, keep_dims=True), is_sound)
    by_place = ()
    for place in tl.static_range(_REFERENCES):
        by_place = by_place + (tl.sum(tl.where(places == place, weights, 0.0), 1, keep_dims=True),)
    for kind in range(kind_count):
        both = own * elements + tl.max(tl.where(kinds == kind, rows * present, 0), 0)
        partner = tl.where(is_reference, 0.0, tl.load(q + both))
        for place in tl.static_range(_REFERENCES):
            partner += by_place[place] * tl.load(
                c6 + (both * _REFERENCES + place) * _REFERENCES + places, is_reference, 0.0
            )
        at = weighed.partners + (slots.to(tl.int64) * kind_count + kind) * RECORD + places
        tl.store(at, partner, slots < atom_room + TILE)


@triton.jit
def sum_pairs(subtotals, tiles, queues, reach, weighed, damping):
    if tl.load(tiles.is_own + tl.program_id(0)) != 0:
        slots = own_slots(tiles)
        weights, slopes = (
            load_record(weighed.weights + 2 * slots * RECORD),
            load_record(weighed.weights + (2 * slots + 1) * RECORD),
        )
        partners = weighed.partners + tl.load(weighed.kinds + slots) * RECORD, tl.load(weighed.kind_count) * RECORD
        own = weights[0] + weights[1], slopes[0] + slopes[1], partners, damping
        add_subtotals(subtotals, tiles, walk(tiles, queues, reach, _attract, own, _zeros(_SUMS)))


@triton.jit
def _attract(sums, own, pair):
    weights, slopes, partners, damping = own
    lower, upper = load_record(
        partners[0] + pair.slot.to(tl.uint32).to(tl.uint64) * partners[1].to(tl.uint32).to(tl.uint64)
    )
    partner = lower + upper
    c6, by_count, q = weights[0] * partner[0], slopes[0] * partner[0], partner[_REFERENCES]
    for place in tl.static_range(1, _REFERENCES):
        c6, by_count = tl.fma(weights[place], partner[place], c6), tl.fma(slopes[place], partner[place], by_count)
    damped, square = damping.a1 * q + damping.a2, pair.square
    damped_square, fourth = damped * damped, square * square
    damped_fourth = damped_square * damped_square
    over_sixth = _reciprocal(fourth * square + damped_fourth * damped_square)
    over_eighth = _reciprocal(fourth * fourth + damped_fourth * damped_fourth)
    sixth_part, eighth_part = damping.s6 * over_sixth, damping.s8 * q * q * over_eighth
    decay = sixth_part + eighth_part
    fall = fourth * (3 * sixth_part * over_sixth + 4 * square * eighth_part * over_eighth)
    faded, slope = decay * pair.fade, c6 * (fall * pair.fade - decay * pair.fade_slope)
    return (sums[0] - c6 * faded,) + _pulled(sums, slope, pair.vector) + (sums[_BY_COUNT] - by_count * faded,)


@triton.jit(do_not_specialize=["atom_room"])
def note_count_gradients(tiles, subtotals, atom_room):
    """Put dE/dCN in each slot's record."""
    slots = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)
    by_count = sum_subtotals(subtotals, slots, slots < atom_room, 1)
    tl.store(tiles.records + slots * RECORD + RECORD - 1, by_count, slots < atom_room)


@triton.jit
def sum_counting_forces(subtotals, tiles, queues, reach):
    if tl.load(tiles.is_own + tl.program_id(0)) != 0:
        upper, lower = load_record(tiles.records + own_slots(tiles) * RECORD)
        add_subtotals(
            subtotals, tiles, walk(tiles, queues, reach, _pull_through_counts, (upper[3], lower[3]), _zeros(_SUMS))
        )


@triton.jit
def _pull_through_counts(sums, own, pair):
    radii, by_count = own
    counted, fall = _counted(radii, pair)
    slope = (by_count + pair.value) * counted * (pair.fade_slope - fall * pair.fade)
    return (sums[0],) + _pulled(sums, slope, pair.vector) + (sums[_BY_COUNT],)


@triton.jit(do_not_specialize=["atom_room"])
def add_dispersion(per_atom, tiles, subtotals, atom_room):
    slots, columns = tl.program_id(0) * _SLOTS + tl.arange(0, _SLOTS)[:, None], tl.arange(0, 16)[None, :]
    live = (slots < atom_room) & (columns < _BY_COUNT)
    # The walks left out these factors: an atom's half of the energy, and the 2 r of dr²/dr.
    factors = tl.where(columns == 0, 0.5, tl.where(columns < _FIRST_STRESS, 2.0, 1.0))
    at = per_atom + tl.load(tiles.atoms + slots, slots < atom_room, 0) * _COLUMNS + columns
    tl.store(at, tl.load(at, live) + factors * sum_subtotals(subtotals + columns, slots, live, _SUMS), live)


@triton.jit
def _pulled(sums, slope, vector):
    """Add a pair whose dE/dr² is `slope` to the sums of force and virial."""
    x, y, z = vector
    fx, fy, fz = slope * x, slope * y, slope * z
    forces = tl.fma(slope, x, sums[1]), tl.fma(slope, y, sums[2]), tl.fma(slope, z, sums[3])
    diagonal = tl.fma(fx, x, sums[4]), tl.fma(fy, y, sums[5]), tl.fma(fz, z, sums[6])
    return forces + diagonal + (tl.fma(fy, z, sums[7]), tl.fma(fx, z, sums[8]), tl.fma(fx, y, sums[9]))


@triton.jit
def _zeros(COUNT: tl.constexpr):
    sums = ()
    for _ in tl.static_range(COUNT):
        sums = sums + (tl.zeros((LANES,), tl.float32),)
    return sums


@triton.jit
def _reciprocal(x):
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
