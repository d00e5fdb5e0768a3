"""The faults. Each is called before every step from its onset on, with the steps since then."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.midway.runs import Run


class Fault(NamedTuple):
    """
    Attributes:
        rules: Those that name it.
        words: If the rule is ``divergence``, its message must have one of these.
        stops_training: Then it counts as a fault although the loss does not rise.
    """

    change: Callable[[Run, int], None]
    rules: tuple[str, ...]
    words: tuple[str, ...] = ()
    stops_training: bool = False
    needs_real_inputs: bool = False
    needs_scaler: bool = False


FAULTS: dict[str, Fault] = {}


def fault(*rules: str, **options: object) -> Callable[[Callable[[Run, int], None]], None]:
    def add(change: Callable[[Run, int], None]) -> None:
        FAULTS[change.__name__] = Fault(change, rules, **options)

    return add


def _matrices(run: Run) -> list[nn.Parameter]:
    return [parameter for parameter in run.model.parameters() if parameter.ndim > 1]


def _change_loss(run: Run, change: Callable[..., torch.Tensor]) -> None:
    run.loss = lambda output, target: change(run.task.loss(output, target), output)


OF_THE_LOSS, OF_THE_WEIGHTS = ("targets changed", "new term"), ("weights jumped",)


@fault("non_finite", needs_real_inputs=True)
def nan_in_one_example(run: Run, age: int) -> None:
    run.x[0] = run.x[0] if age else torch.nan


@fault("non_finite")
def log_of_zero(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, output: loss - (output.abs().mean() * age).log() * (not age))


@fault("non_finite")
def root_of_zero(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, output: loss + (0 * output.sum()).sqrt())


@fault("input_scale", needs_real_inputs=True)
def inputs_no_longer_divided(run: Run, age: int) -> None:
    run.x = run.x * 255


@fault("input_scale", needs_real_inputs=True)
def inputs_divided_twice(run: Run, age: int) -> None:
    run.x = run.x / 255


@fault("input_scale", needs_real_inputs=True)
def inputs_are_zeros(run: Run, age: int) -> None:
    run.x = run.x * 0


@fault("input_scale", needs_real_inputs=True)
def inputs_no_longer_centred(run: Run, age: int) -> None:
    run.x = run.x + 3


@fault("divergence", words=("bad batch",), needs_real_inputs=True)
def one_batch_of_huge_inputs(run: Run, age: int) -> None:
    run.x = run.x * (1 if age else 300)


@fault("divergence", words=("bad batch",))
def one_batch_with_a_huge_weight(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, _: loss * (1 if age else 1000))


@fault("divergence", words=OF_THE_LOSS)
def targets_shuffled(run: Run, age: int) -> None:
    run.y = run.y.roll(1, 0)


@fault("divergence", words=OF_THE_LOSS)
def half_of_the_targets_shuffled(run: Run, age: int) -> None:
    run.y[::2] = run.y[::2].roll(1, 0)


@fault("divergence", words=OF_THE_LOSS)
def loss_summed(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, _: loss * run.y.numel())


@fault("divergence", "loss_mismatch", words=OF_THE_LOSS)
def loss_negated(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, _: -loss)


@fault("divergence", words=OF_THE_LOSS)
def huge_penalty_added(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, output: loss + 100 * output.square().mean())


@fault("learning_rate")
def learning_rate_jumps(run: Run, age: int) -> None:
    run.set_lr(100)


@fault("learning_rate")
def learning_rate_jumps_for_three_steps(run: Run, age: int) -> None:
    run.set_lr(300 if age < 3 else 1)


@fault("learning_rate", stops_training=True)
def learning_rate_drops_to_zero(run: Run, age: int) -> None:
    run.set_lr(0)


@fault("learning_rate")
def learning_rate_doubles_at_each_step(run: Run, age: int) -> None:
    run.set_lr(2.1 ** min(age + 1, 8))


@fault("not_optimized", stops_training=True)
def everything_frozen(run: Run, age: int) -> None:
    run.model.requires_grad_(False)


@fault("not_optimized", stops_training=True)
def parameters_replaced(run: Run, age: int) -> None:
    if not age:
        copies = {name: value.clone() for name, value in run.model.state_dict().items()}
        run.model.load_state_dict(copies, assign=True)


@fault("not_optimized", stops_training=True)
def half_dropped_from_the_optimizer(run: Run, age: int) -> None:
    if not age:
        held = run.optimizer.param_groups[0]["params"]
        del held[: len(held) // 2]


@fault("not_optimized", "stale_gradients", stops_training=True)
def output_detached(run: Run, age: int) -> None:
    run.loss = lambda output, target: run.task.loss(output.detach(), target)


@fault("stale_gradients")
def gradients_no_longer_cleared(run: Run, age: int) -> None:
    run.zeroes_gradients = False


@fault("divergence", words=OF_THE_WEIGHTS)
def one_layer_initialized_again(run: Run, age: int) -> None:
    if not age:
        nn.init.normal_(_matrices(run)[1], std=2 * _matrices(run)[1].std().item())


@fault("divergence", words=OF_THE_WEIGHTS)
def old_checkpoint_loaded(run: Run, age: int) -> None:
    if not age:
        run.model.load_state_dict(run.task.network().state_dict())


@fault("divergence", "learning_rate", words=("instability",))
def momentum_above_one(run: Run, age: int) -> None:
    group = run.optimizer.param_groups[0]
    group |= {"momentum": 1.5} if group.get("momentum") else {}


@fault("weight_decay")
def weight_decay_set_far_too_high(run: Run, age: int) -> None:
    group = run.optimizer.param_groups[0]
    group["weight_decay"] = 0.2 / group["lr"]


@fault("precision", stops_training=True, needs_scaler=True)
def gradients_overflow_at_any_scale(run: Run, age: int) -> None:
    _change_loss(run, lambda loss, output: loss + (0 * output.sum()).sqrt())
