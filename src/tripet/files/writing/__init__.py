"""Frames, tables, exported structures and logs."""
