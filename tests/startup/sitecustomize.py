"""The tests start about a hundred processes, and garbage collection is a quarter of each import."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # Else each exit searches all objects for garbage once more.
