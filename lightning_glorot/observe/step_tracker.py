"""Sees the loss at the backward pass, and the step at the optimizer."""

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from operator import itemgetter
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_glorot._utils import torch_internals
from lightning_glorot._utils.autograd_graph import SHALLOW_GRAPH, free_without_recursion
from lightning_glorot.capture.hooks import this_thread
from lightning_glorot.measure.optimizers import ByHand, OptimizerView, inner_optimizers
from lightning_glorot.observe.attachments import Attachments, patch
from lightning_glorot.observe.hand_updates import HandUpdates

# An optimizer that has not stepped for so many steps is no longer waited for.
_STEPS_UNTIL_IDLE = 32


class StepListener(Protocol):
    def on_backward(self, loss: Tensor, weight: Tensor | None) -> None:
        """``loss``, times any ``weight``, is about to be back-propagated for this step."""

    def after_backward(self) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are complete. It comes once for each update."""

    def on_clipping(self, kind: str, limit: float, norm: Tensor | None) -> None:
        """torch is about to clip the gradients by their ``"norm"`` or by ``"value"``."""

    def end_step(self, is_late: bool = False) -> None:
        """``is_late`` says that the next step's passes have already run."""


class StepTracker:
    """A step ends when every optimizer in use has stepped, or when one steps for a second time.

    Args:
        sees_updates: If false, the trainer calls ``before_update``.
        ends_steps: If false, the trainer calls ``end_step``.

    Attributes:
        is_listening: A trainer turns this off between its batches.
        backward_passes: How many there have been since the last update.
        expects_update: Whether that is as many as the last update had.
        last_update: The id of a weight, and its version after the latest update.
        has_failed: Whether one of them has raised, or is known not to be finite.
        has_discarded: Whether the loop has cleared the earlier ones' gradients on purpose: they
            failed, made a whole step, or came from another line, as those of an attack do.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: OptimizerView,
        listener: StepListener,
        attachments: Attachments,
        *,
        sees_updates: bool,
        ends_steps: bool,
    ) -> None:
        self._model, self._optimizers, self._listener = model, optimizers, listener
        self._sees_updates, self._ends_steps = sees_updates, ends_steps
        self.is_listening, self.backward_passes, self._usual_backward_passes = True, 0, 1
        self._thread = threading.get_ident()
        self._is_sharded = torch_internals.has_sharded_weights(model)
        self.expects_update = self.has_seen_update = self._is_repeat = self._has_stepped = False
        self._evaluated_at: tuple[Tensor, int] | None = None  # A weight, and its version.
        self.has_discarded = self.has_failed = False
        self._line, self._evaluations = tuple[Any, ...](), 0  # Repeats count too.
        self._stepping: tuple[Optimizer, FrameType] | None = None
        self._announced: set[Optimizer] = set()
        self._updated: set[Optimizer] = set()
        self._attachments, self._step_hooks = attachments, attachments.enter_context(ExitStack())
        self._by_hand: HandUpdates | None = None
        self._steps, self._last_steps = 0, dict[Optimizer, float]()
        self.last_update: tuple[int, int] | None = None
        self.use(optimizers.optimizers)

        # Tensor.backward calls the other, but only after it has taken the function modes away.
        for owner in (Tensor, torch.autograd):
            attachments.patch(owner, "backward", self._before_backward, self._after_backward)
        attachments.patch(*torch_internals.CLIPPING_BY_NORM, self._before_clip, is_traceable=True)
        attachments.patch(nn.utils, "clip_grad_value_", self._before_clip, is_traceable=True)

    def use(self, optimizers: Sequence[Any]) -> None:
        """Follow these optimizers from now on, in place of any others."""
        self._step_hooks.close()
        self._optimizers.optimizers, self._awaited = optimizers, set(optimizers)
        self._last_steps = {x: self._last_steps.get(x, -math.inf) for x in optimizers}
        self._owners, self._by_hand = dict[int, Optimizer](), None
        self._weights = set(map(id, self._optimizers.parameters))
        self._updated &= self._awaited
        for optimizer in optimizers:
            if isinstance(optimizer, ByHand):
                guarded = self._attachments.guarded
                self._by_hand = HandUpdates(optimizer, self._end_hand_update, guarded)
                self._step_hooks.callback(self._by_hand.close)
                continue
            # A loop may go around a wrapper's step, as it does with SAM's two steps.
            for part in (optimizer, *inner_optimizers(optimizer)):
                self._owners[id(part)] = optimizer
                self._follow_steps_of(part)

    def follow_scaler(self, scaler: Any) -> None:
        if self._sees_updates:
            self._scaler = scaler
            self._attachments.patch(type(scaler), "update", self._before_scaler_update)

    def look_for_hand_update(self) -> None:
        if self._by_hand:
            self._by_hand.look()

    @property
    def is_stepping(self) -> bool:
        return self._stepping is not None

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
            recent = self._steps - _STEPS_UNTIL_IDLE
            self._awaited = {other for other, step in self._last_steps.items() if step >= recent}
            self.end_step(is_late=True)
        self._announced.add(optimizer)
        self.has_seen_update |= not self._by_hand
        self._listener.before_update(optimizer)

    def end_step(self, is_late: bool = False) -> None:
        self._announced, self._updated, self._thread = set(), set(), threading.get_ident()
        self._steps += 1
        if self.backward_passes and not is_late:  # The trainer has skipped the update.
            self._count_anew()
        self._listener.end_step(is_late)

    def _follow_steps_of(self, optimizer: Optimizer) -> None:
        guarded, hooks = self._attachments.guarded, self._step_hooks
        if torch_internals.has_step_hooks(optimizer):
            hooks.enter_context(optimizer.register_step_pre_hook(guarded(self._before_step)))
            hooks.enter_context(optimizer.register_step_post_hook(guarded(self._after_step)))
            return

        def begin(args: Any, kwargs: Any) -> bool:
            if is_ours := args[0] is optimizer:
                self._before_step(optimizer, args, kwargs, depth=3)
            return is_ours

        def end(error: BaseException | None) -> None:
            if error is None:
                self._after_step(depth=3)

        hooks.callback(patch(type(optimizer), "step", (guarded(begin), guarded(end))))

    def _before_backward(self, args: Any, kwargs: Any) -> bool:
        if not self.is_listening or this_thread.side_passes:
            return False
        if self._by_hand:
            self._by_hand.look()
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
        elif self._by_hand:  # Nothing says when the update comes, so this is the last chance.
            self._by_hand.expect()
            if self.expects_update:
                self.before_update(self._by_hand.optimizer)

    def _before_clip(self, args: Any, kwargs: Any) -> None:
        if self.backward_passes and threading.get_ident() == self._thread:
            limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
            norm = args[2] if len(args) > 2 and isinstance(args[2], Tensor) else None
            self._listener.on_clipping("value" if norm is None else "norm", limit, norm)

    def _is_ours(self, loss: Tensor) -> bool:
        """It also notes whether this repeats the step's loss at other weights, as LBFGS does."""
        waiting: list[Any] = [loss.grad_fn]
        leaves: list[Any] = []
        seen: set[Any] = {None}
        while waiting and not (leaves and id(leaves[-1]) in self._weights):
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += map(itemgetter(0), node.next_functions)
                if len(seen) > SHALLOW_GRAPH:
                    free_without_recursion(node)
                leaf = getattr(node, "variable", None)
                if issubclass(type(leaf), nn.Parameter) or id(leaf) in self._weights:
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
        optimizer = self._owners[id(optimizer)]
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        is_new = self._last_steps.get(optimizer) == -math.inf and self._ends_steps and self._steps
        if is_new and not (self._evaluations or self._updated or closure):
            self._last_steps[optimizer] = self._steps  # Its first step is a part of the one before.
            return
        self._stepping = optimizer, frame
        if self._sees_updates and (not callable(closure) or self.expects_update):
            self.before_update(optimizer)

    def _after_step(self, *_: Any, depth: int = 2) -> None:
        if self._stepping and self._stepping[1] is torch_internals.frame_at(depth):
            optimizer, self._stepping = self._stepping[0], None
            self._end_update(optimizer)

    def _end_hand_update(self, optimizer: Any) -> None:
        self.before_update(optimizer)
        self.has_seen_update = True
        self._end_update(optimizer)

    def _end_update(self, optimizer: Optimizer) -> None:
        if at := self._evaluated_at:
            self.last_update = id(at[0]), torch_internals.version_counter(at[0])
        self._count_anew()
        self._last_steps[optimizer] = self._steps
        self._awaited.add(optimizer)
        self._has_stepped = True
        self._announced.discard(optimizer)
        self._updated.add(optimizer)
        if self._ends_steps and self._updated >= self._awaited:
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
