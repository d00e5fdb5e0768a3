"""``glorot reproduce``."""

from importlib import import_module

from lightning_glorot._utils.errors import InputError, local_folder, one_of


def reproduce(
    study: str,
    out: str = "figures",
    budget: str = "smoke",
    jobs: int | None = None,
    slurm: bool = False,
    slurm_options: dict[str, int | str] | None = None,
    download: bool = False,
    dry_run: bool = False,
    redraw: bool = False,
    only: str | None = None,
    threads: int = 1,
) -> None:
    """Run a study and draw its figures. Run it again to resume.

    Args:
        study: "glorot", "isometry" or "chains". The options after `out` are for the first.
        out: The folder for the results and the pictures.
        budget: "smoke" (minutes), "laptop" (hours) or "paper" (the full protocol).
        jobs: How many runs go at once. By default as many as the cores or the GPUs allow.
        slurm: Send the runs to SLURM as job arrays.
        slurm_options: For submitit, such as `{partition: cpu, time: 240}`.
        download: Fetch MNIST and CIFAR-10 if $GLOROT_DATA_DIR lacks them.
        dry_run: Only print the estimated cost.
        redraw: Write the table, the report and the figures from the saved results alone.
        only: Run only the trials that match these patterns, such as "Side/*;MNIST/Sigmoid".
        threads: CPU threads for each run. More than one pays when fewer runs than cores remain.
    """
    study = one_of("study", study, ("glorot", "isometry", "chains"))
    folder = local_folder("out", out)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from error
    if study != "glorot":
        for name, draw in import_module(f"{__package__}.{study}").FIGURES.items():
            draw().savefig(path := folder / f"{name}.png")
            print(path)
        return

    from lightning_glorot.experiments.paper import report, running  # matplotlib is slow to import.

    if not redraw:
        patterns = [pattern.strip() for pattern in (only or "").split(";") if pattern.strip()]
        plan = running.Plan(budget, folder, download, patterns)
        print(plan.cost(jobs), flush=True)
        if dry_run:
            return
        plan.run(jobs, (slurm_options or {}) if slurm else None, threads)
    print(report.write(folder))
