"""What may move in a structure: its ASE constraints, its symmetry and its vacuum, worked out on the host."""
