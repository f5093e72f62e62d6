"""The work behind `eval`, `relax`, `md`, `elastic`, `phonons` and `neb`."""
