"""Reference energies, forces and stresses: finding them, and the errors against them."""
