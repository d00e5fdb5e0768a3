"""Runs side by side on this machine, each in a process of its own so that a crash ends only it."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from lightning_glorot._utils.errors import InputError
from lightning_glorot.sweeps import worker
from lightning_glorot.sweeps.runs import Run


def run_locally(runs: Sequence[Run], jobs: int | None, threads: int) -> Iterator[None]:
    """Yields about once a second until all have ended."""
    context: Any = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload([__name__])  # Each run then starts without importing torch.
    free, waiting = _slots(runs, jobs, threads), list(runs)
    running: dict[Any, tuple[Any, Run, dict[str, str]]] = {}
    try:
        while waiting or running:
            while waiting and free:
                run, slot = waiting.pop(0), free.pop()
                process = context.Process(target=_as_child, args=(run, {**os.environ, **slot}))
                process.start()
                running[process.sentinel] = process, run, slot
            for sentinel in multiprocessing.connection.wait(running, timeout=1):
                process, run, slot = running.pop(sentinel)
                process.join()
                record_if_silent(run, f"Its process ended with status {process.exitcode}.")
                free.append(slot)
            yield
    finally:
        for process, _, _ in running.values():
            _end(process)


def supervise(run: Run, *, fresh_process: bool) -> None:
    with run.lock(), ExitStack() as stack:
        if run.is_settled():
            return
        run.set_aside_if_outdated()  # The code may have been edited while the run was waiting.
        log = stack.enter_context((run.folder / "log.txt").open("a"))
        # Lightning would take a SLURM job for a cluster of its own, and wait for its ranks.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        if fresh_process:
            command = [sys.executable, "-m", worker.__name__, str(run.folder)]
            done = subprocess.run(command, stdout=log, stderr=log, env=inherited, check=False)
            record_if_silent(run, f"Its process ended with status {done.returncode}.")
            return
        _set_environment(inherited)
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        worker.work(run)


def record_if_silent(run: Run, cause: str) -> None:
    if run.result() is None:
        run.record("crashed", error=cause)


def _as_child(run: Run, environment: dict[str, str]) -> None:
    _set_environment(environment)
    if os.name != "nt":  # The run and all that it starts end with the sweep, however that ends.
        os.setpgid(0, 0)
        threading.Thread(target=_end_with_parent, daemon=True).start()
    # Lightning starts further ranks by running the same command again.
    supervise(run, fresh_process=run.devices > 1)


def _end_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _end(process: Any) -> None:
    """At once, and with its ranks. It resumes from its last checkpoint."""
    with suppress(AttributeError, ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)


def _slots(runs: Sequence[Run], jobs: int | None, threads: int) -> list[dict[str, str]]:
    """For each run that may go at once, the variables that give it its GPUs."""
    devices = max(run.devices for run in runs)
    on_cpu = all(run.config["trainer"].get("accelerator") == "cpu" for run in runs)
    if on_cpu or not (count := torch.cuda.device_count()):
        return [{} for _ in range(jobs or max(cores() // (threads * devices), 1))]
    if devices > count:
        raise InputError(f"A run wants {devices} GPUs, and this machine has {count}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = visible.split(",") if visible else list(map(str, range(count)))
    groups = [",".join(ids[n * devices : (n + 1) * devices]) for n in range(count // devices)]
    return [{"CUDA_VISIBLE_DEVICES": groups[n % len(groups)]} for n in range(jobs or len(groups))]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
