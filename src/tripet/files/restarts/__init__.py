"""The restart file, and the outputs that are kept in step with it."""
