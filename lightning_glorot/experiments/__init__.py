"""Studies that are built from the public pieces."""
