"""The tests start about a hundred processes, and garbage collection is a quarter of each import."""

import gc

gc.set_threshold(200_000)
