"""Optimisers and integrators, written once in torch for a whole batch of structures."""
