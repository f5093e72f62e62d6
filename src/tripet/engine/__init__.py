"""The engine takes batches of structures, and gives their energies, forces and stress."""
