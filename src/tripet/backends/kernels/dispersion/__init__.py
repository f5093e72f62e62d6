"""D3 dispersion. Its pairs are too many to list, so each step sorts the atoms into tiles and walks pairs of tiles."""
