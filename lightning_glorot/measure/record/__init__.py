"""A few numbers from every step of a run, at almost no cost."""
