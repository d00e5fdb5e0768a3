"""Print each speed figure. All of them take about an hour."""

import argparse
import warnings

import torch

from benchmarks.speed import (
    interfaces,
    limits,
    measurement,
    memory,
    monitoring,
    peers,
    steps,
    throughput,
)

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(
            monitoring.default_monitor,
            monitoring.first_steps,
            monitoring.every_step,
            monitoring.one_tensor,
        ),
        *(monitoring.record, monitoring.scaling, monitoring.diagnosis),
        *(measurement.operations, measurement.cpu_time, measurement.deep, measurement.unrolled),
        limits.limits,
        *(memory.memory, memory.initialization),
        *(throughput.updates, throughput.products, throughput.shapeset, throughput.epochs),
        *(interfaces.interfaces, interfaces.commands),
        *(steps.plain_steps, throughput.imports, peers.peers),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.filterwarnings("ignore", module="lightning")
    for name in args.only:
        for line in BENCHMARKS[name]():
            print(line, flush=True)
