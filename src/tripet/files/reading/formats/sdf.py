"""SDF and MOL files, read by RDKit. ASE reads only the first record, and drops its charges and isotopes."""

from collections.abc import Iterator
from functools import partial

from ase import Atoms
from rdkit import Chem, rdBase

from tripet.errors import InputError
from tripet.files.reading.elements import set_symbols
from tripet.files.reading.formats import Record
from tripet.files.reading.formats.text import open_text, split_after
from tripet.files.reading.requirements import Requirement, defer_error


def read_molecules(name: str) -> Iterator[Record]:
    with open_text(name) as file:
        for lines in split_after(file, "$$$$"):
            if (text := "".join(lines)).strip("$ \t\n"):
                yield partial(_molecule, text)


def _molecule(text: str) -> Atoms:
    with rdBase.BlockLogs():
        supplier = Chem.SDMolSupplier()
        supplier.SetData(text, sanitize=False, removeHs=False)
        if (molecule := next(supplier, None)) is None:
            raise InputError("it is not a valid V2000 or V3000 record; its counts line must be its fourth")
    molecule.UpdatePropertyCache(strict=False)
    members, conformer = list(molecule.GetAtoms()), molecule.GetConformer()
    if not conformer.Is3D() and len(members) > 1:
        raise InputError("it is a 2D drawing; generate 3D coordinates, for example with `obabel --gen3d`")
    bonded = [atom for atom in members if atom.GetDegree() and atom.GetSymbol() in "CNO"]
    carbons = [atom for atom in bonded if atom.GetSymbol() == "C"] or bonded
    # Some programs write every bond as single, so a short valence counts only if no carbon has a hydrogen at all.
    if any(atom.GetTotalNumHs() for atom in carbons) and not any(
        other.GetAtomicNum() == 1 for atom in carbons for other in atom.GetNeighbors()
    ):
        raise InputError("its hydrogens are implicit; add them, for example with `obabel -h`")
    atoms = Atoms(positions=conformer.GetPositions(), info=molecule.GetPropsAsDict())
    set_symbols(atoms, [atom.GetSymbol() for atom in members])
    if any(atom.GetIsotope() for atom in members):
        atoms.set_masses([atom.GetMass() if atom.GetIsotope() else None for atom in members])
    if title := molecule.GetProp("_Name").strip():
        atoms.info.setdefault("comment", title)
    if charge := Chem.GetFormalCharge(molecule):
        atoms.info["formal_charge"] = charge
    radicals = sum(atom.GetNumRadicalElectrons() for atom in members)
    if radicals == 1:
        atoms.info["unpaired_electrons"] = 1
    elif radicals and "spin_multiplicity" not in atoms.info:
        reason = "its radicals could couple in several ways; add a field spin_multiplicity"
        defer_error(atoms, Requirement.CHARGE_AND_SPIN, reason)
    return atoms
