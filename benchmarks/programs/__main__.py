"""Label each program by training it, and score the first warning that a monitor gives."""

import argparse
import contextlib
import io
import logging
import multiprocessing
import warnings
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.programs.catalog import PROGRAMS, is_held_out
from benchmarks.programs.program import is_broken, is_correct
from benchmarks.programs.tools import TOOLS, Report
from lightning_glorot._utils.text import table


class Outcome(NamedTuple):
    name: str
    label: str
    loss: float
    report: Report | None

    @property
    def is_right(self) -> bool:
        if self.label == "broken":
            return self.report is not None and self.report.rule in PROGRAMS[self.name].causes
        return self.report is None


def examine(tool: str, seed: int, name: str) -> list[Outcome]:
    """A form that training does not confirm as broken or correct is "unclear", and not scored."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    kind, outcomes = PROGRAMS[name], []
    for broken in (False, True)[: 1 + bool(kind.causes)]:
        before, program = kind(broken, seed).held_out_loss(), kind(broken, seed)
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
            report = TOOLS[tool](program)
        loss = program.held_out_loss()
        holds = is_broken(loss, outcomes[0].loss) if broken else is_correct(loss, before)
        label = (
            ("correct", "broken")[broken] if holds else f"unclear {'fault' if broken else 'twin'}"
        )
        outcomes.append(Outcome(name, label, loss, report))
    return outcomes


def summary(outcomes: list[Outcome]) -> str:
    broken, correct = ([o for o in outcomes if o.label == x] for x in ("broken", "correct"))
    rows = [
        [
            *(o.name, o.label, f"{o.loss:.3g}"),
            *(map(str, o.report) if o.report else "--"),
            "" if o.is_right or o.label.startswith("unclear") else "WRONG",
        ]
        for o in outcomes
    ]
    return "\n".join(
        [
            table(["program", "label", "held-out loss", "first warning", "step", ""], rows),
            f"Right cause first: {sum(o.is_right for o in broken)} of {len(broken)}",
            f"Any warning on a broken program: {sum(bool(o.report) for o in broken)}",
            f"Warnings on correct ones: {sum(not o.is_right for o in correct)} of {len(correct)}",
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Only these programs.")
    parser.add_argument("--only", choices=["tuning", "held-out"])
    parser.add_argument("--tool", choices=TOOLS, default="GlorotMonitor")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with multiprocessing.Pool() as pool:
        for part in [args.only] if args.only else ["tuning", "held-out"]:
            names = [n for n in args.names or PROGRAMS if is_held_out(n) == (part == "held-out")]
            found = pool.map(partial(examine, args.tool, args.seed), names, chunksize=1)
            print(f"\n{part}\n{summary([o for outcomes in found for o in outcomes])}", flush=True)
