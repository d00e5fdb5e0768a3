"""Sees the steps of any training loop, and owns all that is attached for that."""
