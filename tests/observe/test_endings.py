"""However a run ends, its last steps are judged and written, and nothing stays attached."""

import functools
import gc
import io
import signal
import sys
import warnings
import weakref
from contextlib import suppress

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import lightning_glorot as lg
from lightning_glorot.observe import attachments
from tests import loops, zoo
from tests.helpers import Task, make_trainer, python
from tests.observe.plain import network, nothing_is_attached, recorded, sgd, train, warned


@pytest.mark.parametrize("error", [None, FloatingPointError])
def test_a_loop_that_leaves_at_a_nan_learns_its_cause(error):
    model, x = network(), torch.randn(32, 8)
    x[3, 2] = torch.nan
    with suppress(FloatingPointError), lg.watch(model, sgd_ := sgd(model), strict=True) as monitor:
        train(model, sgd_, 11)
        monitor.observe(model(x).square().mean(), x)
        if error:
            raise error
    (finding,) = monitor.findings
    assert finding.step == 11 and finding.message.endswith("in example 3, column 2.")


def test_a_run_that_is_interrupted_soon_after_it_broke_is_judged():
    model = network()
    with (
        suppress(KeyboardInterrupt),
        lg.watch(model, sgd_ := sgd(model), log_dir="logs") as monitor,
    ):
        train(model, sgd_, 285)
        sgd_.param_groups[0]["lr"] = 100
        train(model, sgd_, 10)
        raise KeyboardInterrupt
    assert len(recorded()) == 295 and warned(monitor) == ["learning_rate"]
    assert nothing_is_attached(sgd_)


def test_an_exception_in_lightning_ends_the_run_too():
    def fail(trainer, *args):
        return 1 / (trainer.global_step - 11)

    (net, batch), logger = zoo.mlp(), TensorBoardLogger("logs")
    trainer = make_trainer(
        lg.GlorotMonitor(), LambdaCallback(on_before_backward=fail), logger=logger, max_steps=20
    )
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Task(net), DataLoader([batch] * 20, None))
    assert len(recorded()) == 11 and nothing_is_attached(*trainer.optimizers)


@pytest.mark.parametrize("step", [4, 6])
def test_ctrl_c_in_the_transformers_trainer_leaves_the_model_free(step):
    from transformers import TrainerCallback

    from lightning_glorot.integrations.transformers import GlorotCallback

    class CtrlC(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == step:
                raise KeyboardInterrupt

    (net, batch), callback = zoo.mlp(), GlorotCallback("logs", strict=True)
    model, setting = loops.Model(net), loops.Setting(steps=8)
    with suppress(KeyboardInterrupt):
        loops.transformers_trainer(model, batch, setting, [callback, CtrlC()]).train()
    assert nothing_is_attached() and len(recorded()) == step
    torch.save(model, io.BytesIO())
    weight = weakref.ref(net[0].weight)
    del model, net
    gc.collect()
    assert weight() is None and callback.snapshot.step == 4 - 2 * (step == 4)


def test_a_finished_watch_keeps_no_model_and_can_go_on_while_there_is_one():
    model = network()
    monitor = lg.watch(model, optimizer := sgd(model), log_dir="logs", strict=True)
    for _ in range(2):
        with monitor:
            train(model, optimizer, 3)
    assert len(recorded()) == 6 and monitor.snapshot.step == 4
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None


def watched(model, *arguments, has_nan=False):
    optimizer = sgd(model)
    with lg.watch(*arguments) as monitor:
        train(model, optimizer, 5)
        if has_nan:
            model[0].bias.detach().fill_(torch.nan)
            train(model, optimizer, 5)
    return monitor


CALLS = {
    "watch(model)": lambda model: watched(model, model),
    "watch()": watched,
    "a NaN": lambda model: watched(model, model, has_nan=True),
    "diagnose": lambda model: lg.diagnose(model, torch.randn(32, 8)),
    "initialize": lambda model: lg.initialize(model, "lsuv", torch.randn(32, 8)),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_deleted_model_is_freed_without_a_garbage_collection(call):
    CALLS[call](network())  # A first import can leave a cycle that holds its callers' frames.
    gc.disable()
    try:
        result = CALLS[call](model := network())
        weights = weakref.ref(model[0].weight)
        del model
        assert result is not None and weights() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_sigterm_still_kills_the_process_and_the_last_steps_are_written():
    code = """
import os, signal, time, lightning_glorot as lg
from tests.observe.plain import *
model = network()
with lg.watch(model, optimizer := sgd(model), log_dir="logs"):
    train(model, optimizer, 27)
    try:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(30)
    finally:
        print("Without a handler, this never runs.")
"""
    done = python("-c", code, check=False)
    assert (done.returncode, done.stdout, len(recorded())) == (-signal.SIGTERM, "", 27)


class Preempted(Exception):
    pass


def raises(*args):
    del args
    raise Preempted


def raises_once(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise Preempted


@pytest.mark.parametrize("handler", [raises, raises_once])
def test_what_a_signal_handler_raises_in_our_code_reaches_the_user(handler):
    def run(interrupt):
        model = network()
        signal.signal(signal.SIGUSR1, handler)
        with lg.watch(model, optimizer := sgd(model), log_dir="logs"), calling(interrupt):
            train(model, optimizer, 2)

    reached = set()
    try:
        run(reached.add)
        for code in sorted(reached, key=lambda code: (code.co_filename, code.co_firstlineno))[::9]:
            sent = []

            def send(called, code=code, sent=sent):
                if called is code and not sent:
                    sent.append(True)
                    signal.raise_signal(signal.SIGUSR1)

            with suppress(Preempted):
                run(send)
                assert not sent, code
            assert nothing_is_attached() and torch.is_grad_enabled(), code
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert len(reached) > 200


class calling:
    """Passes on the code of each of our functions as it starts, and lets the action raise there."""

    def __init__(self, action):
        self._action = action

    def __enter__(self):
        def trace(frame, event, argument):
            code = frame.f_code
            is_generator = code.co_flags & 0x20  # Python ignores an error as one is closed.
            if "/lightning_glorot/" in code.co_filename and not is_generator:
                self._action(code)

        sys.settrace(trace)

    def __exit__(self, *exception):
        sys.settrace(None)


@pytest.mark.parametrize("loop", loops.LOOPS)
def test_a_fault_at_each_entry_leaves_the_run_bit_identical(loop, monkeypatch):
    """An entry is an action behind the guard, together with what a front end passes through it."""
    seen, broken = {}, [None]
    guarded = attachments.Attachments.guarded

    def with_faults(self, action):
        def entry(*args):
            target = args[0] if action.__name__ == "_call" else action
            code = getattr(target, "__code__", None) or target.func.__code__
            seen[code] = count = seen.get(code, 0) + 1
            if (code, count) == broken[0]:
                raise ZeroDivisionError
            return action(*args)

        # The tracker counts frames from its own, so it must see one fewer of ours.
        is_step = action.__name__ in ("_before_step", "_after_step")
        action = functools.wraps(action)(functools.partial(action, depth=3)) if is_step else action
        return guarded(self, entry)

    def run(**options):
        seen.clear()
        setting = loops.Setting(torch.float16, accumulate=2, clip=0.1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result, _ = loops.train(loop, zoo.mlp, setting, "logs", **options)
        assert nothing_is_attached()
        return result, sum("stopped measuring" in str(w.message) for w in caught)

    monkeypatch.setattr(attachments.Attachments, "guarded", with_faults)
    alone, _ = run()
    assert run(strict=False) == (alone, 0)
    entries = dict(seen)
    for code, count in entries.items():
        for broken[0] in {(code, 1), (code, count)}:
            assert run(strict=False) == (alone, 1), broken
    assert len(entries) >= 9


def test_nothing_runs_while_a_cuda_graph_is_captured(monkeypatch):
    model, is_capturing = network(), [False]
    optimizer = sgd(model)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing[0])
    watching = lg.watch(model, optimizer, log_dir="logs", strict=True)
    with pytest.warns(RuntimeWarning, match="replays run no Python"), watching:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        train(model, optimizer, 2)
        is_capturing[0] = True
        with torch.profiler.profile() as profile:
            train(model, optimizer)
        is_capturing[0] = False
    outermost = {event.name for event in profile.events() if event.cpu_parent is None}
    assert len(recorded()) == 2 and not outermost & {"aten::item", "aten::stack", "aten::clone"}
