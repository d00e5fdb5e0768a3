"""Print each speed figure, on one core. All of them take about half an hour."""

import argparse
import warnings

import torch

from benchmarks.speed import monitoring, peers, throughput

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(monitoring.default_monitor, monitoring.every_step, monitoring.one_tensor),
        *(monitoring.record, monitoring.memory, monitoring.scaling, monitoring.diagnosis),
        *(throughput.updates, throughput.products, throughput.shapeset, throughput.epochs),
        *(throughput.imports, peers.peers),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="lightning")
    for name in parser.parse_args().only:
        for line in BENCHMARKS[name]():
            print(line, flush=True)
