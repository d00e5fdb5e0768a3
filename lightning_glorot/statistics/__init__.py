"""Tensors become mergeable summaries: ``reduce`` works on the device, ``summary`` on the host."""
