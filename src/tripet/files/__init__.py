"""Structure files in, result files out."""
