"""Each tool trains a program, and gives its first warning."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.programs.peer import RULES_BY_CODE, TorchlensChecks
from benchmarks.programs.program import Program
from lightning_glorot import Finding, GlorotMonitor, watch


class Report(NamedTuple):
    rule: str
    step: int | None


def in_lightning(program: Program) -> Report | None:
    monitor, reports = GlorotMonitor(strict=True), []

    def look(trainer: object, *args: object) -> None:
        reports.append(_first_warning(monitor.findings, len(reports)))

    program.fit(monitor, LambdaCallback(on_train_batch_end=look))
    return next(filter(None, reports), _first_warning(monitor.findings, len(reports)))


def in_a_plain_loop(program: Program) -> Report | None:
    """Programs that need Lightning's manual optimization or its options run there instead."""
    if program.trainer_options or not program.automatic_optimization:
        return in_lightning(program)
    made, program.log = program.configure_optimizers(), lambda *args, **kwargs: None
    optimizer = made["optimizer"] if isinstance(made, dict) else made
    schedule = made["lr_scheduler"] if isinstance(made, dict) else {"interval": None}
    loader, report = program.train_dataloader(), None
    batches = itertools.chain.from_iterable(map(enumerate, itertools.repeat(loader)))
    with watch(program, optimizer, strict=True) as monitor:
        for step, (index, batch) in zip(range(program.steps), batches, strict=False):
            if (loss := program.training_step(batch, index)) is not None:
                monitor.observe(loss, batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            if schedule["interval"] == "step" or (
                schedule["interval"] and index == len(loader) - 1
            ):
                schedule["scheduler"].step()
            if step % 100 == 99:
                with torch.no_grad():
                    program.eval().validation_step(next(iter(program.val_dataloader())), 0)
                program.train()
            report = report or _first_warning(monitor.findings, step)
    return report or _first_warning(monitor.findings, program.steps)


def without_arguments(program: Program) -> Report | None:
    """As under ``glorot run``. Only the step at which the fault began is known."""
    with watch(strict=True) as monitor:
        program.fit()
    return next((Report(f.rule, f.step) for f in monitor.findings if f.severity != "info"), None)


def with_torchlens(program: Program) -> Report | None:
    try:
        program.fit(checks := TorchlensChecks())
    except NotImplementedError:  # It raises this on sparse gradients, which counts as no warning.
        checks.detach()
        program.fit()
        return None
    for warning in checks.warnings[:1]:
        if isinstance(warning, Exception):
            return Report("refused", 0)
        right = set(RULES_BY_CODE.get(warning.code, ())) & set(program.causes)
        return Report(min(right, default=warning.code), warning.accepted_step_id)
    return None


def _first_warning(findings: Sequence[Finding], step: int) -> Report | None:
    return next((Report(f.rule, step) for f in findings if f.severity != "info"), None)


TOOLS: dict[str, Callable[[Program], Report | None]] = {
    "GlorotMonitor": in_lightning,
    "watch": in_a_plain_loop,
    "run": without_arguments,
    "torchlens": with_torchlens,
    "nothing": lambda program: program.fit() and None,
}
