"""CIF, read by gemmi."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import gemmi
import numpy as np
from ase import Atoms
from gemmi import cif

from tripet.errors import InputError
from tripet.files.reading.elements import NUMBERS, set_symbols, symbols_of_labels, symbols_of_names
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.pdb import split_models
from tripet.files.reading.formats.symmetry import distinct, expand, fits, settings_named, triplets
from tripet.files.reading.formats.text import read_text

_IN_P1 = "list the symmetry operations, or save the structure in P 1"


def read_blocks(name: str) -> Iterator[Record]:
    # gemmi keeps to CIF 1.1, which is ASCII.
    text = read_text(name).replace("\xa0", " ").encode("ascii", "backslashreplace").decode()
    if re.search(r"(?im)^\s*_atom_site\.fract_x", text):
        # Rewrite the tags of the newer dictionary, such as _cell.length_a, in the older form.
        text = re.sub(r"(?m)^(\s*_\w+)\.", r"\1_", text)
    # Files that were joined may repeat a block's name, which gemmi refuses.
    text = re.sub(r"(?im)^data_\S*", lambda heading: f"data_{heading.start()}", text)
    try:
        blocks = cif.read_string(text + "\n")
    except (ValueError, RuntimeError) as error:
        raise InputError(f"it is not valid CIF ({str(error).replace('string:', 'line ', 1)})") from None
    for block in blocks:
        # A template leaves blocks in which every value is unknown.
        if any(_column(block, "_atom_site.Cartn_x")):
            yield from split_models(gemmi.make_structure_from_block(block).make_pdb_string().splitlines(keepends=True))
        elif any(_column(block, "_atom_site_fract_x")) or any(_column(block, "_atom_site_Cartn_x")):
            yield partial(_structure, block)


def _structure(block: cif.Block) -> Atoms:
    if _column(block, "_space_group_symop_magn_operation.xyz", "_space_group_symop_ssg_operation_algebraic"):
        raise InputError("magnetic and modulated space groups are not supported; save the structure in P 1")
    sites = _sites(block)
    if not sites.pbc.any():
        return sites
    crystals = [expand(sites, operations) for operations in _settings(block, sites)]
    if len(crystals) > 1:
        # A cell can give one structure under several settings, and then it does not matter which is meant.
        crystals = list({_fingerprint(atoms): atoms for atoms in crystals}.values())
    if len(crystals) > 1 and (formula := _formula(block)):
        crystals = [atoms for atoms in crystals if _has_formula(atoms, formula, block)]
    if len(crystals) != 1:
        raise InputError(f"it does not tell its space group's origin or axes; name them, as in 'F d -3 m :2', {_IN_P1}")
    crystals[0].wrap(eps=0)
    return crystals[0]


def _sites(block: cif.Block) -> Atoms:
    table = block.find("_atom_site_", ["fract_x", "?fract_y", "?fract_z", "?label", "?type_symbol"])
    if not all(_column(block, "_atom_site_fract_x")):
        # A row in which nothing is known is a template's placeholder.
        for index in reversed(range(len(table))):
            if all(cif.is_null(table[index][column]) for column in range(5) if table.has_column(column)):
                table.remove_row(index)
    types, labels = _column(block, "_atom_site_type_symbol"), _column(block, "_atom_site_label")
    names, known = labels or types, [*_formula(block)]
    if types and all(types):
        symbols = symbols_of_labels([re.sub(r"\d*[-+]\d*$", "", symbol) for symbol in types], known)
    else:
        symbols = symbols_of_names(labels, known)
    is_fractional = any(_column(block, "_atom_site_fract_x"))
    tags = [f"_atom_site_{'fract' if is_fractional else 'Cartn'}_{axis}" for axis in "xyz"]
    coordinates = np.array([_numbers(block, tag) for tag in tags]).T
    atoms = Atoms(positions=coordinates)
    is_real = np.array([flag != "dum" for flag in _column(block, "_atom_site_calc_flag")] or [True] * len(atoms))
    occupancies, hydrogens = _numbers(block, "_atom_site_occupancy"), _numbers(block, "_atom_site_attached_hydrogens")
    for faults, fault in (
        (np.isnan(coordinates).any(axis=1), "has no position; give it one, or remove it"),
        (abs(occupancies - 1) > 1e-3, "has partial occupancy; make an ordered structure first"),
        (hydrogens > 0, "has hydrogens with no positions; add them as sites"),
    ):
        if len(faults) and (faults & is_real).any():
            raise InputError(f"the site {names[(faults & is_real).argmax()]} {fault}")
    atoms = atoms[is_real]
    set_symbols(atoms, np.array(symbols)[is_real].tolist())
    lengths = [_number(block, f"_cell_length_{axis}") for axis in "abc"]
    if is_fractional or not np.isnan(lengths).all():
        angles = [_number(block, f"_cell_angle_{name}") for name in ("alpha", "beta", "gamma")]
        if not np.min(lengths + angles) > 0:
            raise InputError("its cell is incomplete; give three _cell_length and three _cell_angle values")
        atoms.cell, atoms.pbc = lengths + angles, True
    if is_fractional:
        atoms.set_scaled_positions(atoms.positions)
    return atoms


def _settings(block: cif.Block, sites: Atoms) -> list[list[str]]:
    """List the symmetry operations of each setting of the space group that the block could mean."""
    cell = gemmi.UnitCell(*sites.cell.cellpar())
    listed = _column(block, "_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz")
    listed = distinct(tuple(filter(None, listed)))
    if len(listed) > 1:
        return [listed]
    if hall := _value(block, "_space_group_name_Hall", "_symmetry_space_group_name_Hall"):
        return [triplets(gemmi.symops_from_hall(hall))]
    name = _value(block, "_space_group_name_H-M_alt", "_symmetry_space_group_name_H-M", "_space_group_name_H-M_ref")
    number = _value(block, "_space_group_IT_number", "_symmetry_Int_Tables_number")
    groups = settings_named(name, cell) if name else [*gemmi.spacegroup_table()]
    groups = [group for group in groups if str(group.number) == number or (name and not number)]
    origin = _value(block, "_space_group_IT_coordinate_system_code", "_symmetry_space_group_setting")[:1]
    groups = [group for group in groups if group.ext == origin] or groups
    settings = [triplets(group.operations()) for group in groups if fits(cell, group)]
    if listed or not (name or number):
        # A file that lists only x,y,z may still name a group, provided that it lists every atom of the cell.
        if settings and all(len(expand(sites, operations)) > len(sites) for operations in settings):
            raise InputError(f"it names the space group {name or number}, but lists only the operation x,y,z; {_IN_P1}")
        return [listed]
    if not settings:
        raise InputError(
            f"the space group {name or number!r} is unknown, or does not fit the cell or its number; {_IN_P1}"
        )
    return settings


def _fingerprint(atoms: Atoms) -> frozenset[tuple[int, ...]]:
    grid = np.rint(atoms.get_scaled_positions() * 960).astype(int) % 960
    return frozenset(map(tuple, np.column_stack([atoms.numbers, grid]).tolist()))


def _formula(block: cif.Block) -> dict[str, float]:
    parts = re.findall(r"([A-Z][a-z]?)(\d*\.?\d*)", _value(block, "_chemical_formula_sum"))
    return {symbol: float(count or 1) for symbol, count in parts if symbol in NUMBERS}


def _has_formula(atoms: Atoms, formula: dict[str, float], block: cif.Block) -> bool:
    counts = Counter(atoms.get_chemical_symbols())
    units = _number(block, "_cell_formula_units_Z")
    units = units if units > 0 else len(atoms) / sum(formula.values())
    return all(abs(counts[symbol] - units * count) < 0.1 for symbol, count in formula.items())


def _column(block: cif.Block, *tags: str) -> list[str]:
    """The values of the first of these tags that the block has. An unknown value, ? or ., becomes an empty string."""
    return next(filter(None, ([*map(cif.as_string, block.find_values(tag))] for tag in tags)), [])


def _value(block: cif.Block, *tags: str) -> str:
    return next((value.strip() for tag in tags for value in _column(block, tag) if value), "")


def _numbers(block: cif.Block, tag: str) -> np.ndarray:
    """The values of a tag as numbers, with NaN for an unknown one."""
    values = _column(block, tag)
    numbers = np.array([*map(cif.as_number, values)])
    for value in np.array(values)[np.isnan(numbers)]:
        if value:
            raise InputError(f"{tag} is {str(value)!r}, which is not a number")
    return numbers


def _number(block: cif.Block, tag: str) -> float:
    return next(iter(_numbers(block, tag)), np.nan)
