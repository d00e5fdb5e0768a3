"""W&B offline, and MLflow with a local store."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from torch import nn
from torch.utils.data import DataLoader

from lightning_glorot import GlorotMonitor
from tests.helpers import Task, make_trainer
from tests.viewer.runs import network


def fit(logger):
    batches = DataLoader([(torch.randn(32, 16), torch.randint(2, (32,)))] * 3, None)
    trainer = make_trainer(GlorotMonitor(strict=True), logger=logger, max_steps=2)
    trainer.fit(Task(network(10, nn.Sigmoid)), batches)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
def test_wandb_gets_findings_histograms_pictures_and_the_report(monkeypatch):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path(name).absolute()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    try:
        fit(WandbLogger(offline=True))
    finally:
        wandb.teardown()
    (run,) = Path("wandb").glob("offline-run-*")
    (finding,) = run.glob("files/media/html/diagnosis/vanishing_gradients*")
    assert "initialize(model, &quot;auto&quot;" in finding.read_text()
    assert len(list(run.glob("files/media/images/by_depth/*.png"))) == 2
    records = next(run.glob("*.wandb")).read_bytes()
    assert all(
        t in records for t in (b"activations/01_net.act0", b"histogram", b"glorot-report.html")
    )
    staged = [path for path in Path("DATA").rglob("*") if path.is_file()]
    assert any(b"<title>Glorot report" in path.read_bytes() for path in staged)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_mlflow_gets_findings_pictures_and_the_report(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    fit(MLFlowLogger(tracking_uri=Path("store").absolute().as_uri()))
    (artifacts,) = Path("store").rglob("artifacts")
    assert "initialize(" in (artifacts / "diagnosis/vanishing_gradients-step-0.txt").read_text()
    assert len(list(artifacts.glob("by_depth/GlorotMonitor/*.png"))) == 2
    assert '"rule": "vanishing_gradients"' in (artifacts / "glorot-report.html").read_text()
