"""``glorot find-lr``: the search for a learning rate, with the arguments of ``fit``."""

import json
import logging
import math
import sys
from contextlib import redirect_stdout
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.utilities import CombinedLoader
from typing_extensions import override

from lightning_glorot._utils.errors import InputError
from lightning_glorot._utils.random_state import forked_generators
from lightning_glorot.capture.private_copy import PrivateCopy
from lightning_glorot.cli.diagnosing import load_weights
from lightning_glorot.training.cli import TrainingCLI
from lightning_glorot.training.learning_rate import find_learning_rate


class _SearchTrainer(Trainer):
    def find_lr(
        self,
        model: LightningModule,
        datamodule: LightningDataModule | None = None,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
        budget: int | None = None,
    ) -> None:
        """Suggest a learning rate. The exit status is 1 if none can help.

        Args:
            model: The model.
            datamodule: Its data.
            ckpt_path: A checkpoint whose weights to start from.
            weights_only: Allowed so that a config of `fit` works. Loading is always weights-only.
            budget: The most updates to spend. By default a tenth of the run, from 200 to 2,000.
        """
        with redirect_stdout(sys.stderr):  # The model's own prints must not spoil the JSON.
            if ckpt_path:
                load_weights(model, ckpt_path)
            steps = self._planned_steps(model, datamodule)
            self.found = find_learning_rate(
                model, datamodule, max_steps=steps, budget=budget, trainer=self
            )

    def _planned_steps(self, model: LightningModule, datamodule: Any) -> int:
        limits = [self.max_steps] if self.max_steps > 0 else []
        if (self.max_epochs or 0) > 0:
            source = datamodule or model
            with forked_generators(model):
                source.prepare_data()
                source.setup("fit")
                loader, limit = source.train_dataloader(), self.limit_train_batches
                batches = _length(loader) / self.world_size
            batches = min(batches, limit) if isinstance(limit, int) else batches * limit
            if batches < math.inf:
                limits.append(
                    math.ceil(batches / self.accumulate_grad_batches) * (self.max_epochs or 0)
                )
        if not limits:
            raise InputError("The length of the run is not known. Set --trainer.max_steps.")
        return min(limits)


def _length(loaders: Any) -> float:
    """How many batches an epoch has. A CombinedLoader can say so only once it has started."""
    with PrivateCopy() as private:
        if not isinstance(loaders := private.of(loaders), CombinedLoader):
            loaders = CombinedLoader(loaders, "max_size_cycle")
        return sized_len(iter(loaders)) or math.inf


class FindLearningRateCLI(TrainingCLI):
    def __init__(self, args: list[str]) -> None:
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        super().__init__(
            ["find_lr", *args[1:]], trainer_class=_SearchTrainer, save_config_callback=None
        )

    @staticmethod
    @override
    def subcommands() -> dict[str, set[str]]:
        return {"find_lr": {"model", "datamodule"}}

    @override
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")

    def after_find_lr(self) -> None:
        found = self.trainer.found  # type: ignore[attr-defined]
        print(json.dumps(found.to_dict(), indent=2) if self.config.find_lr.json else found)
        if found.lr is None:
            sys.exit(1)
