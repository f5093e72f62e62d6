"""The names under which a frame holds the optional results, such as uncertainties and features."""

UNCERTAINTY, UNCERTAINTIES = "energy_uncertainty", "energy_uncertainties"
PER_STRUCTURE = (UNCERTAINTY, "energy_rot_std")
PER_ATOM = (UNCERTAINTIES, "features", "forces_rot_std")
