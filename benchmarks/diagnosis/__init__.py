"""Is the diagnosis right, and do its remedies work? `python -m benchmarks.diagnosis`."""
