"""Turns the logs of runs into one page, for a file or for TensorBoard."""
