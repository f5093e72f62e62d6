"""Benchmarks: whole force calls beside upet, and matrix products beside cuBLAS."""
