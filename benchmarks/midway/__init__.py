"""Runs that break midway, and long runs that do not."""
