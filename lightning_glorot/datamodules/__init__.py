"""Labelled images, in batches whose order depends on the seed alone."""
