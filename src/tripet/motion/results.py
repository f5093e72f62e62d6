"""The results of a force call that a run keeps on the device, by their names in a frame."""

from torch import Tensor

from tripet.engine.potential import Potential
from tripet.motion.state import DeviceState, Role, per_atom, per_structure
from tripet.structures.extras import UNCERTAINTIES, UNCERTAINTY
from tripet.structures.system import Outputs

_OUTPUT_FIELDS = {UNCERTAINTY: "uncertainty", UNCERTAINTIES: "uncertainties"}


class Results:
    """It has the energy, the forces, the stress, and the optional results for which the potential was loaded."""

    def __init__(self, state: DeviceState, potential: Potential, *, volumes: bool, energies: bool) -> None:
        options, columns = potential.options, [per_structure("energy"), per_atom("forces", 3)]
        columns += [per_structure("stress", 6), per_structure("volumes")] if volumes else [per_structure("stress", 6)]
        if energies:
            columns.append(per_atom("energies"))
        if options.uncertainty:
            columns += [per_structure(UNCERTAINTY), per_atom(UNCERTAINTIES)]
        if options.features:
            hypers = potential.checkpoint.hypers
            columns.append(per_atom("features", hypers.readouts * hypers.backbone_width))
        if options.rotational_average_order is not None:
            columns += [per_structure("energy_rot_std"), per_atom("forces_rot_std", 3)]
        self.tensors = dict(zip((c.name for c in columns), state.allocate(columns, Role.HISTORY), strict=True))
        self.per_atom = {column.name for column in columns if column.rows == "atom"}

    def picked_from(self, outputs: Outputs) -> dict[str, Tensor]:
        found = outputs._asdict() | {f"{name}_rot_std": spread for name, spread in (outputs.spreads or {}).items()}
        return {name: found[_OUTPUT_FIELDS.get(name, name)] for name in self.tensors}
