"""The names, in a frame, of the results that a potential gives only if it was loaded for them."""

UNCERTAINTY, UNCERTAINTIES = "energy_uncertainty", "energy_uncertainties"
PER_STRUCTURE = (UNCERTAINTY, "energy_rot_std")
PER_ATOM = (UNCERTAINTIES, "features", "forces_rot_std")
