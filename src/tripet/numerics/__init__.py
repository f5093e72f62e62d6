"""Number formats, their splitting, and their emulation in plain torch."""
