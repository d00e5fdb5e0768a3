"""Sees the loss at the backward pass, and the step at the optimizer."""

import threading
from operator import itemgetter
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot.capture.hooks import this_thread
from lightning_glorot.measure.optimizers import OptimizerView, inner_optimizers
from lightning_glorot.observe.attachments import Attachments


class StepListener(Protocol):
    def on_backward(self, loss: Tensor, weight: Tensor | None) -> None:
        """``loss``, times any ``weight``, is about to be back-propagated for this step."""

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete. It comes once for each update."""

    def end_step(self, is_late: bool = False) -> None:
        """``is_late`` says that the next step's passes have already run."""


class StepTracker:
    """A step ends when every optimizer has stepped, or when one steps for a second time.

    Args:
        sees_updates: If false, the trainer calls ``before_update``.
        ends_steps: If false, the trainer calls ``end_step``.

    Attributes:
        is_listening: A trainer turns this off between its batches.
        backward_passes: How many there have been since the last update.
        expects_update: Whether that is as many as the last update had.
        has_failed: Whether one of them has raised, or is known not to be finite.
        has_discarded: Whether the loop has cleared the earlier ones' gradients on purpose: they
            failed, made a whole step, or came from another line, as those of an attack do.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: OptimizerView,
        scaler: Any,
        listener: StepListener,
        attachments: Attachments,
        *,
        sees_updates: bool,
        ends_steps: bool,
    ) -> None:
        self._model, self._optimizers, self._listener = model, optimizers, listener
        self._sees_updates, self._ends_steps = sees_updates, ends_steps
        self.is_listening, self.backward_passes, self._usual_backward_passes = True, 0, 1
        self._thread, self._weights = threading.get_ident(), set[int]()
        self._is_sharded = torch_internals.has_sharded_weights(model)
        self.expects_update = self.has_seen_update = self._is_repeat = self._has_stepped = False
        self._evaluated_at: tuple[Tensor, int] | None = None  # A weight, and its version.
        self.has_discarded = self.has_failed = False
        self._line, self._evaluations = tuple[Any, ...](), 0  # Repeats count too.
        self._stepping: tuple[Optimizer, FrameType] | None = None
        self._announced: set[Optimizer] = set()
        self._updated: set[Optimizer] = set()
        self._owners: dict[int, Optimizer] = {}

        # Tensor.backward calls the other, but only after it has taken the function modes away.
        for owner in (Tensor, torch.autograd):
            attachments.patch(owner, "backward", self._before_backward, self._after_backward)
        for optimizer in optimizers.optimizers:
            # A loop may go around a wrapper's step, as it does with SAM's two steps.
            for part in (optimizer, *inner_optimizers(optimizer)):
                self._owners[id(part)] = optimizer
                self._follow_steps_of(part, attachments)
        if scaler is not None and sees_updates:
            self._scaler = scaler
            attachments.patch(type(scaler), "update", self._before_scaler_update)

    @property
    def is_mid_step(self) -> bool:
        """Whether some optimizers have stepped, and others have not."""
        return bool(self._updated)

    @property
    def misses_updates(self) -> bool:
        """Whether the backward passes go on without one, as when the optimizer is replaced."""
        return not self.has_seen_update or self._evaluations > 16 * self._usual_backward_passes

    def expect_last_pass(self) -> None:
        """The trainer knows that the next backward pass ends the step, however short that is."""
        self._usual_backward_passes = 1

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._announced:
            return
        if self._ends_steps and optimizer in self._updated:
            self.end_step(is_late=True)
        self._announced.add(optimizer)
        self.has_seen_update = True
        self._listener.before_update(optimizer)

    def end_step(self, is_late: bool = False) -> None:
        self._announced, self._updated, self._thread = set(), set(), threading.get_ident()
        if self.backward_passes and not is_late:  # The trainer has skipped the update.
            self._count_anew()
        self._listener.end_step(is_late)

    def _follow_steps_of(self, optimizer: Optimizer, attachments: Attachments) -> None:
        if torch_internals.has_step_hooks(optimizer):
            before = attachments.guarded(self._before_step)
            after = attachments.guarded(self._after_step)
            attachments.enter_context(optimizer.register_step_pre_hook(before))
            attachments.enter_context(optimizer.register_step_post_hook(after))
            return

        def begin(args: Any, kwargs: Any) -> bool:
            if is_ours := args[0] is optimizer:
                self._before_step(optimizer, args, kwargs, depth=3)
            return is_ours

        def end(error: BaseException | None) -> None:
            if error is None:
                self._after_step(depth=3)

        attachments.patch(type(optimizer), "step", begin, end)

    def _before_backward(self, args: Any, kwargs: Any) -> bool:
        if not self.is_listening or this_thread.side_passes:
            return False
        loss = args[0] if args else kwargs["tensors"]
        weight = args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
        if not isinstance(loss, Tensor):
            loss, weight = _as_one_loss(loss, weight), None
        if loss is None or torch_internals.graph_task_id() != -1 or not self._is_ours(loss):
            return False
        self._evaluations += 1
        if not self._is_repeat:
            caller = torch_internals.frame_at(3)
            earlier, self._line = self._line, (caller.f_code, caller.f_lineno)
            is_whole = self.expects_update and self.has_seen_update
            is_apart = self.has_failed or is_whole or earlier != self._line
            first = self._evaluated_at if self.backward_passes and is_apart else None
            self.has_discarded = first is not None and first[0].grad is None
            if self.has_discarded and earlier == self._line:
                self.backward_passes = 0
            self.backward_passes += 1
            self.expects_update = self.backward_passes >= self._usual_backward_passes
            self._listener.on_backward(loss, weight if isinstance(weight, Tensor) else None)
        return True

    def _after_backward(self, error: BaseException | None) -> None:
        if error is not None or self._is_repeat:
            self.has_failed |= error is not None
            return
        self._listener.after_backward()
        if self._stepping and self._sees_updates and self.expects_update:  # Inside a closure.
            self.before_update(self._stepping[0])

    def _is_ours(self, loss: Tensor) -> bool:
        """It also notes whether this repeats the step's loss at other weights, as LBFGS does."""
        waiting: list[Any] = [loss.grad_fn]
        leaves: list[Any] = []
        seen: set[Any] = {None}
        while waiting and not (leaves and id(leaves[-1]) in self._weights):
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += map(itemgetter(0), node.next_functions)
                if issubclass(type(leaf := getattr(node, "variable", None)), nn.Parameter):
                    leaves.append(leaf)
        if leaves and id(leaves[-1]) not in self._weights:  # The model may have new parameters.
            self._weights = set(map(id, (*self._model.parameters(), *self._optimizers.parameters)))
            own = [leaf for leaf in leaves if id(leaf) in self._weights]
            if not (own or self._is_sharded):  # FSDP runs the pass on other tensors.
                return False
            leaves = own
        if not leaves:
            self._is_repeat = False
            return threading.get_ident() == self._thread
        weight, version = self._evaluated_at or (leaves[-1], None)
        now = torch_internals.version_counter(weight)
        self._evaluated_at = weight, now if version is None else version
        self._is_repeat = version is not None and version != now and not self._is_sharded
        return True

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any, depth: int = 2) -> None:
        """``depth`` counts the frames from here to the one that makes the step."""
        frame = torch_internals.frame_at(depth)
        caller: FrameType | None = frame
        while self._stepping and caller and caller is not self._stepping[1]:
            caller = caller.f_back
        if (self._stepping and caller) or torch_internals.graph_task_id() != -1:
            return  # It is a part of an outer step, or a hook steps during the backward pass.
        self._stepping = (optimizer := self._owners[id(optimizer)]), frame
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if self._sees_updates and (not callable(closure) or self.expects_update):
            self.before_update(optimizer)

    def _after_step(self, *_: Any, depth: int = 2) -> None:
        if self._stepping and self._stepping[1] is torch_internals.frame_at(depth):
            optimizer, self._stepping = self._stepping[0], None
            self._end_update(optimizer)

    def _end_update(self, optimizer: Optimizer) -> None:
        self._count_anew()
        self._has_stepped = True
        self._announced.discard(optimizer)
        self._updated.add(optimizer)
        if self._ends_steps and len(self._updated) == len(self._optimizers.optimizers):
            self.end_step()

    def _count_anew(self) -> None:
        self._usual_backward_passes = self.backward_passes or self._usual_backward_passes
        self.backward_passes, self._evaluations, self._evaluated_at = 0, 0, None
        self.expects_update = self.has_failed = False

    def _before_scaler_update(self, args: Any, kwargs: Any) -> None:
        """A step that the scaler skips calls no optimizer. Only the scaler's update shows it."""
        if args[0] is not self._scaler:
            return
        if not self._has_stepped:
            for optimizer in self._optimizers.optimizers:
                self.before_update(optimizer)
                self._end_update(optimizer)
        self._has_stepped = False


def _as_one_loss(roots: Any, gradients: Any) -> Tensor | None:
    """For a backward pass from several tensors, whose graphs it joins."""
    if not (isinstance(roots, list | tuple) and roots and all(map(torch.is_tensor, roots))):
        return None
    if len(roots) == 1 and gradients is None:
        return roots[0]
    weights = gradients if isinstance(gradients, list | tuple) else [gradients] * len(roots)
    with torch.enable_grad(), torch_internals.without_function_modes():
        terms = [r if w is None else r * w for r, w in zip(roots, weights, strict=True)]
        return torch.stack([term.sum().to(roots[0].device) for term in terms]).sum()
