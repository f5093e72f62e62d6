"""Batches in, energies, forces and stress out."""
