"""Which networks are trained, on what, and for how long."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

ROWS = {
    "Softsign": ("softsign", "standard"),
    "Softsign N": ("softsign", "normalized"),
    "Tanh": ("tanh", "standard"),
    "Tanh N": ("tanh", "normalized"),
    "Sigmoid": ("sigmoid", "standard"),
}
FIXED = "Sigmoid, auto"
# Each with its class, and its folder under $GLOROT_DATA_DIR.
DATA = {
    "Shapeset": ("ShapesetDataModule", None),
    "MNIST": ("MNISTDataModule", "mnist"),
    "CIFAR-10": ("CIFAR10DataModule", "cifar10"),
    "Small-ImageNet": ("SmallImageNetDataModule", "imagenet"),
}
# Test errors in percent, from Table 1 of Glorot and Bengio (2010), in the order of DATA.
_PUBLISHED = {
    "Softsign": (16.27, 1.64, 55.78, 69.14),
    "Softsign N": (16.06, 1.72, 53.8, 68.13),
    "Tanh": (27.15, 1.76, 55.9, 70.58),
    "Tanh N": (15.60, 1.64, 52.92, 68.57),
    "Sigmoid": (82.61, 2.21, 57.28, 70.66),
}
SIDE, FINITE, ESCAPE = "Side", "Finite", "Shapeset/Sigmoid, depth 4"
_WIDTHS = {"growing": (0.5, 0.75, 1, 1.25, 1.5), "shrinking": (1.5, 1.25, 1, 0.75, 0.5)}


@dataclass(frozen=True)
class Budget:
    """
    Attributes:
        steps: Updates on Shapeset, and on each other data set.
        tuning_steps: The same for the runs that choose the learning rate and the pixel scaling.
        sigmoid_steps: Updates for the standard sigmoid on the other data sets.
        escape_steps: Updates for the four-layer sigmoid of Figure 2.
        side_width, side_steps, side_seeds: For all but the table and Figure 2.
        rates: Factors on each activation's middle learning rate.
        further: How many more learning rates are tried, one by one, while the best lies at an end.
        finite: The size of finite Shapeset.
        evaluated: How many validation and test examples count.
    """

    width: int
    steps: tuple[int, int]
    tuning_steps: tuple[int, int]
    sigmoid_steps: int
    escape_steps: int
    side_width: int
    side_steps: int
    rates: tuple[float, ...]
    finite: int
    pixels: tuple[str, ...] = ("unit", "centered")
    side_seeds: int = 3
    evaluated: int = 10_000
    further: int = 2


_FULL = 5_000_000
BUDGETS = {
    "smoke": Budget(
        width=32,
        steps=(40, 40),
        tuning_steps=(20, 40),
        sigmoid_steps=40,
        escape_steps=40,
        side_width=16,
        side_steps=20,
        rates=(1,),
        finite=200,
        pixels=("unit",),
        side_seeds=1,
        evaluated=200,
        further=0,
    ),
    "laptop": Budget(
        width=1000,
        steps=(250_000, 100_000),
        tuning_steps=(25_000, 10_000),
        sigmoid_steps=200_000,
        escape_steps=3_000_000,
        side_width=250,
        side_steps=100_000,
        rates=(0.3, 1, 3),
        finite=10_000,
    ),
    "paper": Budget(
        width=1000,
        steps=(_FULL, _FULL),
        tuning_steps=(_FULL, _FULL),
        sigmoid_steps=_FULL,
        escape_steps=_FULL,
        side_width=1000,
        side_steps=_FULL,
        rates=(0.03, 0.1, 0.3, 1, 3),
        finite=100_000,
    ),
}
# The standard sigmoid's is the one at which a pilot on MNIST left chance level soonest.
_MIDDLE_RATE = {"tanh": 0.01, "softsign": 0.03, "sigmoid": 1.0}
# Standard tanh starts sooner on [0, 1] and ends better on [−1, 1], so a comparison fixes these.
_CENTERED = ("centered",)


@dataclass(frozen=True)
class Trial:
    """One number of the report. Validation chooses from the grid. Its last key is a step size.

    Attributes:
        further: As in ``Budget``.
        seeds: How many seeds run with the chosen setting. The first makes the choice.
        is_drawn: Whether a figure needs its curves.
    """

    data: str
    model: dict[str, Any]
    grid: dict[str, list[Any]]
    steps: int
    tuning_steps: int
    further: int
    model_class: str = "lightning_glorot.MLP"
    data_options: dict[str, Any] = field(default_factory=dict)
    seeds: int = 1
    is_drawn: bool = True

    @property
    def is_mlp(self) -> bool:
        return "hidden_sizes" in self.model

    def config(self, steps: int, evaluated: int) -> dict[str, Any]:
        batches = max(evaluated // self.data_options.get("batch_size", 10), 1)
        watch = {"class_path": f"{__package__}.watch.Watch", "init_args": {"examples": evaluated}}
        is_watched = steps == self.steps and self.is_drawn
        trainer = {
            "max_steps": steps,
            "val_check_interval": steps,
            "check_val_every_n_epoch": None,
            "limit_val_batches": batches,
            "limit_test_batches": batches if steps == self.steps else 0,
            "num_sanity_val_steps": 0,
            "log_every_n_steps": 500,
            "callbacks": [watch] if is_watched else None,
        }
        data = {
            "class_path": f"lightning_glorot.{DATA[self.data][0]}",
            "init_args": self.data_options,
        }
        model = {"class_path": self.model_class, "init_args": self.model}
        return {"model": model, "data": data, "trainer": trainer}


def published(data: str, row: str) -> float:
    """The paper's test error in percent."""
    return _PUBLISHED[row][list(DATA).index(data)]


def trials(budget: Budget, data_sets: list[str]) -> dict[str, Trial]:
    """By "group/name", the table first."""
    table = {f"{data}/{row}": t for data in data_sets for row, t in _column(budget, data).items()}
    return table | {ESCAPE: _escape(budget)} | dict(_side_trials(budget))


def _column(budget: Budget, data: str) -> dict[str, Trial]:
    five = [budget.width] * 5
    lengths = [n[data != "Shapeset"] for n in (budget.steps, budget.tuning_steps)]
    column = {row: _network(budget, data, five, lengths, *ROWS[row]) for row in ROWS}
    if data != "Shapeset":
        # A short run favours the learning rate that leaves chance soonest, which is too high.
        full = [budget.sigmoid_steps] * 2
        column["Sigmoid"] = _network(budget, data, five, full, *ROWS["Sigmoid"], 0.3, _CENTERED)
    return column | {FIXED: _network(budget, data, five, lengths, "sigmoid", "auto", 0.01)}


def _escape(budget: Budget) -> Trial:
    """Until it escapes, all learning rates are at chance, so no short run can choose one."""
    four, full = [budget.width] * 4, [budget.escape_steps] * 2
    if max(budget.tuning_steps) < budget.escape_steps:
        budget = replace(budget, rates=(1,), pixels=("unit",), further=0)
    return _network(budget, "Shapeset", four, full, *ROWS["Sigmoid"], 0.1)


def _side_trials(budget: Budget) -> Iterator[tuple[str, Trial]]:
    def side(
        row: str, shape: tuple[float, ...] = (1,) * 5, rate: float = 0.03, **options: Any
    ) -> Trial:
        widths, full = (
            [round(budget.side_width * share) for share in shape],
            [budget.side_steps] * 2,
        )
        trial = _network(budget, "Shapeset", widths, full, *ROWS[row], rate, _CENTERED, **options)
        return replace(trial, seeds=budget.side_seeds, is_drawn=False)

    ours = "lightning_glorot.experiments"
    for row in ("Tanh", "Tanh N"):
        for depth in range(1, 6):
            trial = replace(side(row, (1,) * depth), is_drawn=depth == 5)
            yield f"{SIDE}/{row}, depth {depth}", trial
        for name, shape in _WIDTHS.items():
            yield f"{SIDE}/{row}, {name}", side(row, shape)
        for rates, rate in (("hessian", 0.01), ("variance", 0.03)):
            trial = side(row, rate=rate, rates=rates, fused_sgd=False)
            yield f"{SIDE}/{row}, {rates}", replace(trial, model_class=f"{ours}.ScaledRatesMLP")
        yield f"{SIDE}/{row}, quadratic", side(row, rate=0.1, loss="quadratic")
    trial = side("Tanh N", pretraining_steps=budget.side_steps // 20)
    pretrained = replace(trial, model_class=f"{ours}.PretrainedMLP", is_drawn=True)
    yield f"{SIDE}/Tanh, pre-trained", pretrained

    finite = {"train_size": budget.finite}
    yield f"{FINITE}/Tanh N", replace(side("Tanh N"), data_options=finite, seeds=1)
    grid = {"model.gamma": [3 * factor for factor in budget.rates]}
    svm = Trial("Shapeset", {}, grid, 1, 1, budget.further, f"{ours}.SVM", is_drawn=False)
    yield f"{FINITE}/SVM", replace(svm, data_options={**finite, "batch_size": 200})


def _network(
    budget: Budget,
    data: str,
    widths: list[int],
    lengths: list[int],
    activation: str,
    init: str,
    middle_rate: float | None = None,
    pixels: tuple[str, ...] | None = None,
    **options: Any,
) -> Trial:
    """``lengths`` are the updates of the full run, and those of the runs that choose."""
    middle_rate = middle_rate or _MIDDLE_RATE[activation]
    rates = [round(middle_rate * factor, 6) for factor in budget.rates]
    grid: dict[str, list[Any]] = {"data.pixels": list(pixels or budget.pixels), "model.lr": rates}
    model = {"hidden_sizes": widths, "activation": activation, "init": init, "fused_sgd": True}
    return Trial(data, model | options, grid, lengths[0], lengths[1], budget.further)
