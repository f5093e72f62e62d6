"""What LAMMPS's commands and library functions do not reach, or not during a run. It is called by its C++ symbols."""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lammps import lammps

_PRE_REVERSE, _VIRTUAL_TABLE = "_ZN9LAMMPS_NS11FixExternal11pre_reverseEii", "_ZTVN9LAMMPS_NS11FixExternalE"
_INFO = "_ZN9LAMMPS_NS4Info7commandEiPPc"
_FIND_COMPUTE = "_ZNK9LAMMPS_NS6Modify17get_compute_by_idERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_TOTAL_AND_PER_ATOM = 3
_STYLE_GLOBAL, _SIZE_VECTOR = 0, 3
_WORD = ctypes.sizeof(ctypes.c_void_p)
_MOST_WORDS = 128
"""From the start of a fix or a compute to any member that is looked for here."""

_MODIFY = 10
"""Among the pointers that begin a LAMMPS instance, the one to the object that holds its fixes and computes."""

_SUMS_OF_TERMS = {
    "pe": "",
    "pe/atom": "",
    "pressure": "NULL",
    "stress/atom": "NULL",
    "centroid/stress/atom": "NULL",
}
"""The computes whose keywords choose terms, and the arguments that come before those keywords."""


def fix_address(lmp: "lammps", fix: str) -> int:
    """Where a `fix external` is in memory."""
    # The library gives out the address of one member. The fix begins before it, with a pointer into its class's table.
    lmp.fix_external_set_vector_length(fix, 1)
    lmp.fix_external_set_vector(fix, 1, 0.0)
    extract = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 4)
    member = extract(("lammps_extract_fix", lmp.lib))(lmp.lmp, fix.encode(), _STYLE_GLOBAL, _SIZE_VECTOR, 0, 0)
    mark = ctypes.addressof(ctypes.c_char.in_dll(lmp.lib, _VIRTUAL_TABLE)) + 2 * _WORD
    words = (member // _WORD * _WORD - back * _WORD for back in range(_MOST_WORDS))
    return next(address for address in words if ctypes.c_void_p.from_address(address).value == mark)


def per_atom_energy_request(lmp: "lammps", fix: int) -> Callable[[], None]:
    """A function that tells the fix to keep per-atom energies. It holds until the next step of dynamics.

    `fix external` keeps them only if its `pre_reverse` method was last told to, and LAMMPS calls that in dynamics
    alone. In a minimisation they would be zero, or stale.
    """
    method = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int)((_PRE_REVERSE, lmp.lib))
    return partial(method, fix, _TOTAL_AND_PER_ATOM, 0)


def info_during_run(lmp: "lammps", fix: int, *arguments: str) -> None:
    """The `info` command. It needs of its object only the links to LAMMPS that a fix begins with too."""
    method = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)((_INFO, lmp.lib))
    method(fix, len(arguments), (ctypes.c_char_p * len(arguments))(*map(os.fsencode, arguments)))


def setup_flag(lmp: "lammps") -> ctypes.c_int:
    """A live view of the flag that is set while a run or a minimisation makes its first force call."""
    return ctypes.c_int.from_address(lmp.lib.lammps_last_thermo(lmp.lmp, b"setup", 0))


class ComputeKeywords:
    """Tells which terms a compute sums, in a LAMMPS built with GCC's C++ library, as on Linux. Make it between runs."""

    def __init__(self, lmp: "lammps") -> None:
        self._lmp, self._flags = lmp, {}
        if not hasattr(lmp.lib, _FIND_COMPUTE):
            return
        for style, arguments in _SUMS_OF_TERMS.items():
            # A compute has a flag each for pair, bond, angle, dihedral and improper, and then for kspace and fix in
            # either order. One with known keywords shows where they are.
            lmp.command(f"compute tripet_probe all {style} {arguments} pair angle improper kspace")
            members = self._members("tripet_probe")
            pair = next(at for at in range(len(members)) if members[at : at + 5] == [1, 0, 1, 0, 1])
            self._flags[style] = pair, pair + 5 + members[pair + 5]
            lmp.command("uncompute tripet_probe")

    def has_pair_without_fix(self, compute: str, style: str) -> bool:
        if style not in self._flags:
            return False
        members, (pair, fix) = self._members(compute), self._flags[style]
        return bool(members[pair] and not members[fix])

    def _members(self, compute: str) -> ctypes.Array[ctypes.c_int]:
        modify = ctypes.cast(self._lmp.lmp, ctypes.POINTER(ctypes.c_void_p))[_MODIFY]
        name = ctypes.create_string_buffer(compute.encode())
        string = (ctypes.c_size_t * 4)(ctypes.addressof(name), len(name.value))
        find = ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 3)((_FIND_COMPUTE, self._lmp.lib))
        return (ctypes.c_int * (2 * _MOST_WORDS)).from_address(find(modify, string))
