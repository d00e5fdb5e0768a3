"""How well a suggested learning rate ends, beside a full grid of whole runs."""
