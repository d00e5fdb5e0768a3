"""``glorot sweep``."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from lightning_glorot._utils.errors import InputError, local_folder, whole_number
from lightning_glorot._utils.files import write_text
from lightning_glorot._utils.text import printable, some, table
from lightning_glorot.sweeps import origin, results, spec
from lightning_glorot.sweeps.local import run_locally
from lightning_glorot.sweeps.runs import Run
from lightning_glorot.sweeps.slurm import run_on_slurm
from lightning_glorot.writers.secrets import without_secrets


def sweep(
    file: str,
    out: str = "sweep",
    jobs: int | None = None,
    threads: int = 1,
    slurm: bool = False,
    dry_run: bool = False,
) -> None:
    """Run a config over a grid of values, and choose by validation. Run it again to resume.

    Args:
        file: A config of `glorot fit`, with a `sweep:` section.
        out: The folder for the results.
        jobs: How many runs go at once. By default as many as the cores or the GPUs allow.
        threads: CPU threads for each process.
        slurm: Send the runs to SLURM as a job array.
        dry_run: Only list the runs.
    """
    folder = local_folder("out", out)
    plan, runs = spec.load(file, folder)
    if dry_run:
        print(_listing(runs))
        return
    complete(runs, jobs, threads, plan.slurm if slurm else None)
    if edited := [run.name for run in runs if run.is_outdated()]:
        raise InputError(
            f"Your code was edited after the start of {some(edited)}, so the results cannot be "
            "compared. They are kept. Run the same command to bring them up to date."
        )

    settings = results.settings_of(runs)
    write_text(folder / "results.csv", results.runs_as_csv(settings))
    if not any(setting.finished for setting in settings):
        raise InputError(f"No run finished. Their logs are in {folder / 'work'}.")
    metric = results.validation_metric(settings, plan.metric)
    groups: dict[str, list[results.Setting]] = {}
    for setting in settings:
        groups.setdefault(json.dumps([setting.values[key] for key in plan.per]), []).append(setting)
    for best in filter(
        None, (results.choose(group, metric, plan.mode) for group in groups.values())
    ):
        best.is_chosen = True
    write_text(folder / "summary.csv", results.summary_as_csv(settings))
    print(results.summary_as_text(settings, metric))
    print(f"\nEach run is in {folder / 'results.csv'}, and each setting in summary.csv.")


def complete(
    runs: Sequence[Run], jobs: int | None, threads: int, slurm: Mapping[str, Any] | None
) -> None:
    """See to it that every run has a result, showing the progress and the time left."""
    whole_number("threads", threads, 1, 4096)
    whole_number("jobs", 1 if jobs is None else jobs, 1, 4096)
    waiting = list({run.name: run for run in runs if not run.is_settled()}.values())
    if not waiting:
        return
    if count := sum(run.is_outdated() for run in waiting):
        kept = waiting[0].out / "outdated"
        print(f"Your code has changed for {count} of the runs. Their old files go to {kept}.")
    started_from = origin.of_command(waiting[0].out)
    try:
        for run in waiting:
            run.prepare(started_from)
    except OSError as error:
        raise InputError(f"Cannot write in {waiting[0].out}: {error.strerror}.") from error
    # Before any worker starts, since the libraries size their thread pools when they load.
    os.environ["OMP_NUM_THREADS"] = str(threads)
    known = all(run.steps for run in runs)
    sizes = {run.name: (run.steps or 1) if known else 1 for run in runs}

    def done() -> float:
        return sum(sizes.values()) - sum(sizes[r.name] * (1 - r.progress()) for r in waiting)

    if slurm is None:
        ticks = run_locally(waiting, jobs, threads)
    else:
        ticks = run_on_slurm(waiting, jobs, threads, slurm)
    with tqdm(
        total=sum(sizes.values()),
        initial=done(),
        smoothing=0,
        miniters=0,
        mininterval=1 if sys.stderr.isatty() else 60,
        bar_format="{percentage:3.0f}%|{bar}| {desc} {elapsed} gone, {remaining} left",
    ) as bar:
        for _ in ticks:
            ended = {run.name: result for run in waiting if (result := run.result())}
            for run in (r for r in waiting if r.name in ended):
                if (status := ended[run.name]["status"]) != "finished":
                    cause = ended[run.name].get("error", "").partition("\n")[0]
                    line = f"{run.name} {json.dumps(without_secrets(run.values))} {status}. {cause}"
                    bar.write(printable(line), sys.stderr)
            waiting = [run for run in waiting if run.name not in ended]
            bar.set_description_str(f"{len(sizes) - len(waiting)} of {len(sizes)} runs,", False)
            bar.update(done() - bar.n)


def _listing(runs: Sequence[Run]) -> str:
    rows = [
        [
            run.name,
            *map(results.as_text, without_secrets(run.values).values()),
            str(run.config["seed_everything"]),
            "outdated" if run.is_outdated() else (run.result() or {}).get("status", "to do"),
        ]
        for run in runs
    ]
    return table(["run", *runs[0].values, "seed", "status"], rows)
