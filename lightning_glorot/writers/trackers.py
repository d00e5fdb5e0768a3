"""What the user's loggers get, other than TensorBoard's."""

import os
import re
import shutil
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

from lightning_glorot._utils.files import atomic_path
from lightning_glorot._utils.lightning_internals import csv_logger_copy, is_instance_of
from lightning_glorot.statistics.histogram import Histogram

REPORT = "glorot-report.html"


class Tracker:
    """Any of Lightning's loggers takes scalars."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        self.logger.log_metrics(dict(scalars), step)

    def add_media(
        self, histograms: dict[str, Histogram], pictures: dict[str, Any], step: int
    ) -> None:
        pass

    def add_texts(self, texts: dict[str, str], step: int) -> None:
        pass

    def add_report(self, make_page: Callable[[], str]) -> None:
        pass


class _Csv(Tracker):
    """Rows left in the logger's buffer could fail later, in the user's call. So a copy of the
    logger saves ours at once, and the file gets all of them or none."""

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        twin = csv_logger_copy(self.logger)
        twin.log_metrics(dict(scalars), step)
        theirs, ours = self.logger.experiment, twin.experiment
        path = Path(theirs.metrics_file_path).expanduser()
        if not path.parent.is_dir():  # It is remote, or gone.
            ours.save()
        elif path.exists() and set(ours.metrics_keys).issuperset(set().union(*ours.metrics)):
            size = path.stat().st_size
            try:
                ours.save()
            except OSError:
                os.truncate(path, size)
                raise
        else:  # For a new column, Lightning empties the file and writes it again.
            with atomic_path(path) as temporary:
                if path.exists():
                    shutil.copy(path, temporary)
                ours.metrics_file_path = str(temporary)
                ours.save()
        theirs.metrics_keys = ours.metrics_keys  # The logger must know the columns of its file.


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

    def add_report(self, make_page: Callable[[], str]) -> None:
        import wandb

        run = self.logger.experiment
        artifact = wandb.Artifact(f"glorot-report-{run.id}", "report")
        with artifact.new_file(REPORT, "w", encoding="utf-8") as file:
            file.write(make_page())
        run.log_artifact(artifact)


class _MLflow(Tracker):
    """It has no histograms."""

    def add_scalars(self, scalars: dict[str, float], step: int) -> None:
        """It takes few characters and no long names. The layer's number keeps the tags apart."""
        valid = {re.sub(r"[^\w/. -]", "-", tag, flags=re.A)[:250]: v for tag, v in scalars.items()}
        super().add_scalars(valid, step)

    def add_media(
        self, histograms: dict[str, Histogram], pictures: dict[str, Any], step: int
    ) -> None:
        for tag, picture in pictures.items():
            self.logger.experiment.log_image(self.logger.run_id, picture, f"{tag}/step-{step}.png")

    def add_texts(self, texts: dict[str, str], step: int) -> None:
        for tag, text in texts.items():
            self.logger.experiment.log_text(self.logger.run_id, text, f"{tag}-step-{step}.txt")

    def add_report(self, make_page: Callable[[], str]) -> None:
        self.logger.experiment.log_text(self.logger.run_id, make_page(), REPORT)


def tracker_for(logger: Any) -> Tracker:
    kinds = {"CSVLogger": _Csv, "WandbLogger": _Wandb, "MLFlowLogger": _MLflow}
    return next((k for name, k in kinds.items() if is_instance_of(logger, name)), Tracker)(logger)
