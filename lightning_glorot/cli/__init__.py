"""The ``glorot`` command."""
