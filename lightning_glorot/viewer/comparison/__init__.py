"""Tells where two runs first part, and what changed between them."""
