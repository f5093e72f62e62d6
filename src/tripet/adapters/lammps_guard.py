"""Stop a run in which something would ask the pair style alone. The model is a fix, so that would leave it out."""

import re
from functools import partial

from tripet.adapters.lammps_internals import ComputeKeywords, info_during_run, setup_flag
from tripet.adapters.lammps_setup import list_styles, plain_style
from tripet.adapters.lammps_world import World
from tripet.errors import InputError

_ASK_THE_PAIR_STYLE = {
    r"compute born/matrix": "take elastic constants from the stress of strained cells",
    r"compute stress/(cartesian|cylinder|mop|mop/profile|spherical)|compute pressure/cylinder": (
        "bin compute stress/atom with fix ave/chunk"
    ),
    r"compute (group/group|pair|pair/local|.*/tally|fabric)": "use compute pe/atom, stress/atom or the atoms' forces",
    r"compute (fep|fep/ta|ti|hma)": "use compute pe, with rerun for a changed system",
    r"fix numdiff(/virial)?": "use dynamical_matrix, or displace_atoms or change_box with run 0",
    r"fix sgcmc": "use fix atom/swap with semi-grand yes",
    r"fix bond/swap": "remove it",
}
"""From LAMMPS's source: the styles that call the pair style but no fix, or read only its totals. Each has a remedy."""

_NEED_A_HYBRID_STYLE = ("fix gcmc", "fix widom")
"""Under a hybrid style they take the whole energy. Whether they were given `full_energy` cannot be seen from here."""


class RunGuard:
    """Checks each run as it starts, since a script goes on after the model is added. Make it between runs."""

    def __init__(self, world: World, fix: int) -> None:
        self._world, self._lmp = world, world.lmp
        self._info, self._is_starting = partial(info_during_run, world.lmp, fix), setup_flag(world.lmp)
        self._keywords = ComputeKeywords(world.lmp)
        self._was_hybrid = self._lmp.extract_global("pair_style").startswith("hybrid")

    def check(self) -> None:
        """All ranks raise, or none."""
        if self._lmp.extract_global("respa_levels"):
            raise InputError("run_style respa is not supported: it never calls fix external after the first step")
        if not self._is_starting:
            return
        pair_style = self._lmp.extract_global("pair_style")
        is_hybrid = pair_style.startswith("hybrid")
        if self._was_hybrid and not is_hybrid:
            raise InputError(
                f"under pair_style {pair_style}, a restart file would run on without the model, and fix gcmc and "
                f"widom would miss it; {_as_hybrid(pair_style)}"
            )
        for kind, name, full_style in list_styles(self._world, self._info):
            style = plain_style(full_style)
            command = f"{kind} {style}"
            remedies = [remedy for pattern, remedy in _ASK_THE_PAIR_STYLE.items() if re.fullmatch(pattern, command)]
            if command in _NEED_A_HYBRID_STYLE and not is_hybrid:
                remedies.append(_as_hybrid(pair_style))
            if kind == "compute" and self._keywords.has_pair_without_fix(name, style):
                remedies.append("add the keyword fix after pair")
            if remedies:
                raise InputError(
                    f"{kind} {name} ({style}) asks the pair style, and would miss the model; {remedies[0]}"
                )


def _as_hybrid(pair_style: str) -> str:
    style = "zero" if pair_style == "none" else pair_style
    return f"write `pair_style hybrid {style} ...` and `pair_coeff * * {style} ...` instead"
