"""Score the reports on runs that break midway, and count warnings on long healthy runs."""

import argparse
import contextlib
import io
import logging
import math
import multiprocessing
import warnings
import zlib
from functools import cache
from statistics import median
from typing import Any, NamedTuple

import torch

from benchmarks.midway import early, healthy
from benchmarks.midway.faults import FAULTS
from benchmarks.midway.runs import HELD_OUT, TUNING, Run
from benchmarks.programs.catalog import PROGRAMS
from lightning_glorot import GlorotMonitor
from lightning_glorot._utils.text import table

MOST_DELAY, MOST_ERROR, STEPS_AFTER = 25, 5, 60
ONSETS = range(150, 650)


class Outcome(NamedTuple):
    fault: str
    task: str
    is_harmful: bool
    rule: str
    delay: int | None
    error: int | None
    is_right: bool
    message: str


@cache
def healthy_twin(task_name: str, seed: int) -> Run:
    return Run((TUNING | HELD_OUT)[task_name], seed).train(ONSETS.stop + STEPS_AFTER)


def examine(name: str, task_name: str, seed: int) -> Outcome | None:
    """A fault counts if it stops the training, or if the loss is still well above its twin's."""
    fault, task = FAULTS[name], (TUNING | HELD_OUT)[task_name]
    if fault.needs_real_inputs and not task.examples("train")[0].is_floating_point():
        return None
    onset = ONSETS[zlib.crc32(f"{name} {task_name} {seed}".encode()) % len(ONSETS)]

    def change(run: Run, step: int) -> None:
        if step >= onset:
            fault.change(run, step - onset)

    run = Run(task, seed, torch.amp.GradScaler("cpu", enabled=fault.needs_scaler))
    run, twin = run.train(onset + STEPS_AFTER, change, strict=True), healthy_twin(task_name, seed)
    later = slice(onset + MOST_DELAY - 10, onset + MOST_DELAY + 10)
    loss, usual = (median(map(abs, r.losses[later])) for r in (run, twin))
    usual_limit = usual + 0.25 * max(usual, twin.losses[0] - usual)
    is_harmful = fault.stops_training or not (loss < usual_limit and math.isfinite(run.losses[-1]))
    first = next(((step, f) for step, f in run.reports if f.severity != "info"), None)
    if first is None:
        return Outcome(name, task_name, is_harmful, "-", None, None, False, "")
    step, finding = first
    delay, error = step - onset, (finding.step or 0) - onset
    is_named = finding.rule != "divergence" or any(w in finding.message for w in fault.words)
    is_right = finding.rule in fault.rules and is_named
    is_right &= 0 <= delay <= MOST_DELAY and abs(error) <= MOST_ERROR
    return Outcome(
        name, task_name, is_harmful, finding.rule, delay, error, is_right, finding.message
    )


def examine_healthy(name: str, seed: int) -> tuple[int, str]:
    if name in healthy.GAMES:
        program, monitor = PROGRAMS[name](False, seed), GlorotMonitor(strict=True)
        updates = healthy.STEPS * (1 + (not program.automatic_optimization))
        program.fit(monitor, max_steps=updates, val_check_interval=1000)
        findings, end = monitor.findings, program.held_out_loss()
    else:
        task, change = (healthy.HEALTHY_TUNING | healthy.HEALTHY_HELD_OUT)[name]
        run = Run(task, seed).train(healthy.STEPS, change, strict=True)
        findings, end = [finding for _, finding in run.reports], median(run.losses[-500:])
    found = "".join(f"\n    {f.severity} {f.rule} since {f.step}: {f.message}" for f in findings)
    return sum(f.severity != "info" for f in findings), f"{name}: the loss ends at {end:.3g}{found}"


def quietly(function: Any, *arguments: Any) -> Any:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


def summary(outcomes: list[Outcome]) -> str:
    scored = [outcome for outcome in outcomes if outcome.is_harmful]
    rows = [
        [
            o.fault,
            o.task,
            o.rule,
            o.delay,
            o.error,
            "harmless" if not o.is_harmful else "WRONG" * (not o.is_right),
        ]
        for o in outcomes
    ]
    wrong = [f"{o.fault}, {o.task}: {o.message}" for o in scored if o.message and not o.is_right]
    return "\n".join(
        [
            table(["fault", "task", "first warning", "delay", "error of onset", ""], rows),
            *wrong,
            f"Right in cause, delay and onset: {sum(o.is_right for o in scored)} of {len(scored)}, "
            f"of {len({o.fault for o in scored})} kinds. Reported at all: "
            f"{sum(o.delay is not None for o in scored)}.",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["faults", "healthy", "early"])
    parser.add_argument("names", nargs="*", help="Only these faults or runs.")
    parser.add_argument("--held-out", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with multiprocessing.Pool() as pool:
        if args.part == "faults":
            tasks = HELD_OUT if args.held_out else TUNING
            jobs = [(examine, f, t, args.seed) for f in args.names or FAULTS for t in tasks]
            print(summary(list(filter(None, pool.starmap(quietly, jobs, 1)))))
        elif args.part == "healthy":
            names = args.names or (
                [*healthy.HEALTHY_HELD_OUT, *healthy.GAMES]
                if args.held_out
                else healthy.HEALTHY_TUNING
            )
            found = pool.starmap(quietly, [(examine_healthy, n, args.seed) for n in names], 1)
            print(*(text for _, text in found), sep="\n")
            print(f"Warnings in {len(names) * healthy.STEPS:,} steps: {sum(n for n, _ in found)}")
        else:
            jobs = [(early.describe, *experiment) for experiment in early.experiments()]
            print(*pool.starmap(quietly, jobs, 1), sep="\n")
