"""Diagnoses a model, and then searches for its learning rate."""

from dataclasses import replace

from tqdm.auto import tqdm

from lightning_glorot.tuning.batches import check_loader
from lightning_glorot.tuning.learner import Learner
from lightning_glorot.tuning.result import LearningRateSearch
from lightning_glorot.tuning.sandbox import Sandbox
from lightning_glorot.tuning.search import search
from lightning_glorot.tuning.trials import TrialRunner

_PLATEAU = (
    "The search took the learning rate to be constant where ReduceLROnPlateau would lower it."
)


def find_for(learner: Learner, sandbox: Sandbox, max_steps: int, budget: int) -> LearningRateSearch:
    """It uses up the learner's optimizer and schedulers, and leaves the rest as it was."""
    check_loader(learner.loader)
    with tqdm(total=budget, desc="Finding the learning rate", unit="update", leave=False) as bar:
        runner = TrialRunner(learner, sandbox, max_steps, bar.update)
        findings = runner.findings()
        if any(finding.severity == "error" for finding in findings):
            return LearningRateSearch(findings=findings)
        found = search(runner, max_steps, budget)
    return replace(found, findings=findings, notes=(_PLATEAU,) * runner.schedule.ignores_plateaus)
