"""The work behind `tripet eval`, `tripet relax` and `tripet md`."""
