"""PET itself: its weights, folded at load, and its wiring, written once for every backend."""
