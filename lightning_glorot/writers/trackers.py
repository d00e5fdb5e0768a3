"""What Weights & Biases and MLflow get besides scalars."""

from abc import ABC, abstractmethod
from html import escape
from typing import Any

from lightning_glorot._utils.lightning_internals import is_instance_of
from lightning_glorot.statistics.histogram import Histogram

REPORT = "glorot-report.html"


class Tracker(ABC):
    def __init__(self, logger: Any) -> None:
        self.logger = logger

    @abstractmethod
    def add_media(
        self, histograms: dict[str, Histogram], pictures: dict[str, Any], step: int
    ) -> None: ...

    @abstractmethod
    def add_texts(self, texts: dict[str, str], step: int) -> None: ...

    @abstractmethod
    def add_report(self, page: str) -> None: ...


class _Wandb(Tracker):
    def add_media(
        self, histograms: dict[str, Histogram], pictures: dict[str, Any], step: int
    ) -> None:
        import wandb

        media: dict[str, Any] = {tag: wandb.Image(picture) for tag, picture in pictures.items()}
        for tag, h in histograms.items():
            media[tag] = wandb.Histogram(np_histogram=(list(h.counts), list(h.edges)))
        self.logger.log_metrics(media, step)

    def add_texts(self, texts: dict[str, str], step: int) -> None:
        import wandb

        pages = {tag: wandb.Html(f"<pre>{escape(text)}</pre>") for tag, text in texts.items()}
        self.logger.log_metrics(pages, step)

    def add_report(self, page: str) -> None:
        import wandb

        run = self.logger.experiment
        artifact = wandb.Artifact(f"glorot-report-{run.id}", "report")
        with artifact.new_file(REPORT, "w", encoding="utf-8") as file:
            file.write(page)
        run.log_artifact(artifact)


class _MLflow(Tracker):
    """It has no histograms."""

    def add_media(
        self, histograms: dict[str, Histogram], pictures: dict[str, Any], step: int
    ) -> None:
        for tag, picture in pictures.items():
            self.logger.experiment.log_image(self.logger.run_id, picture, f"{tag}/step-{step}.png")

    def add_texts(self, texts: dict[str, str], step: int) -> None:
        for tag, text in texts.items():
            self.logger.experiment.log_text(self.logger.run_id, text, f"{tag}-step-{step}.txt")

    def add_report(self, page: str) -> None:
        self.logger.experiment.log_text(self.logger.run_id, page, REPORT)


def tracker_for(logger: Any) -> Tracker | None:
    kinds = {"WandbLogger": _Wandb, "MLFlowLogger": _MLflow}
    return next(
        (kind(logger) for name, kind in kinds.items() if is_instance_of(logger, name)), None
    )
