"""Time and memory to load CIFAR-10's training rows, and ten times as many. Linux only.

python benchmarks/image_loading.py PATH/TO/train.parquet
"""

import multiprocessing
import os
import resource
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def load(source: Path) -> tuple[float, float, float]:
    """Seconds to build, seconds from the cache, and megabytes above the imports at the peak."""
    import datasets  # noqa: F401  Not to count its import.

    from lightning_glorot import ImageDataModule

    before, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(2):
        started = time.monotonic()
        ImageDataModule(source).setup()
        times.append(time.monotonic() - started)
    return times[0], times[1], (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    results = []
    for copies in (1, 10):
        with TemporaryDirectory() as scratch:
            os.environ["GLOROT_CACHE_DIR"] = f"{scratch}/cache"
            (source := Path(scratch, "set")).mkdir()
            for n in range(copies):
                shutil.copyfile(sys.argv[1], source / f"train-{n}.parquet")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results.append(pool.apply(load, [source]))
        print("{}× the rows: {:.1f} s, {:.1f} s cached, {:.0f} MB".format(copies, *results[-1]))
    print("Ratios:", *(f"{ten / one:.1f}" for one, ten in zip(*results, strict=True)))
