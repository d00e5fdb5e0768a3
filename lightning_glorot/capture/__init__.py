"""Observing any network's forward and backward pass without changing it."""
