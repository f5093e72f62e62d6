"""Structures from files, with a module for each format."""
