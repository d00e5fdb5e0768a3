"""``watch()`` finds the models, the optimizers and the steps from what a program does."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import lightning_glorot as lg
from tests.observe.plain import (
    bits_of,
    loss_of,
    network,
    nothing_is_attached,
    recorded,
    sgd,
    summary,
    train,
    unwatched,
    warned,
)


def watch(*args, **options):
    return lg.watch(*args, log_dir="logs", strict=True, **options)


def folders():
    return sorted(path.parent.as_posix() for path in Path("logs").rglob("summary.json"))


@pytest.mark.parametrize("given", ["nothing", "nothing, before the model", "model", "optimizer"])
def test_it_gives_what_a_watch_with_all_arguments_does(given):
    with lg.watch(model := network(), optimizer := sgd(model), log_dir="given") as expected:
        train(model, optimizer, 9)
    monitor = watch() if "before" in given else None
    optimizer = sgd(model := network())
    arguments = {"model": {"model": model}, "optimizer": {"optimizer": optimizer}}
    monitor = monitor or watch(**arguments.get(given, {}))
    train(model, optimizer, 9)
    monitor.close()
    assert monitor.snapshot == expected.snapshot and recorded() == recorded("given")
    assert nothing_is_attached(optimizer)
    found, wanted = summary(), summary("given")
    del found["facts"]["versions"], wanted["facts"]["versions"]
    assert found == wanted


def with_data(weight):
    weight.data.add_(weight.grad, alpha=-0.1)


@torch.no_grad()
def in_place(weight):
    weight -= 0.1 * weight.grad


def with_new_memory(weight):
    weight.data = weight.data - 0.1 * weight.grad


@pytest.mark.parametrize("update", [with_data, in_place, with_new_memory])
@pytest.mark.parametrize("batches", [1, 3])
def test_weights_that_are_updated_by_hand(update, batches):
    def run(watching):
        model, losses = network(), []
        with watching() as monitor:
            for _ in range(9):
                model.zero_grad()
                parts = [(loss := loss_of(model), loss.backward())[0] for _ in range(batches)]
                losses.append(sum(parts).item())
                gradient = model[0].weight.grad.std(correction=0).item()
                for weight in model.parameters():
                    update(weight)
        return bits_of(model), losses, gradient, monitor

    bits, losses, gradient, monitor = run(watch)
    assert bits == run(unwatched)[0] and recorded() == pytest.approx(losses)
    stats = monitor.snapshot.parameters["0.weight"]
    assert stats.weight_gradient_std == pytest.approx(gradient, 1e-4) and stats.update_ratio > 0
    assert list(monitor.snapshot.layers) == ["1"] and not warned(monitor)
    assert summary()["steps"] == 9 and summary()["facts"]["optimizers"][0]["class"] == "ByHand"


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_loose_tensors_without_any_module(has_optimizer):
    weight, losses = torch.zeros(8, 3, requires_grad=True), []
    with watch() as monitor:
        optimizer = has_optimizer and torch.optim.SGD([weight], 0.1)
        for _ in range(6):
            (loss := loss_of(lambda x: x @ weight)).backward()
            optimizer.step() if optimizer else in_place(weight)
            weight.grad = None
            losses.append(loss.item())
    assert recorded() == pytest.approx(losses) and not warned(monitor)
    assert summary()["facts"]["model"]["moved"] == 24


class Generator(nn.Sequential):
    pass


class Critic(nn.Sequential):
    pass


@pytest.mark.parametrize("critic_steps", [1, 3])
def test_the_networks_of_a_gan_are_one_run(critic_steps):
    monitor = watch()
    generator = Generator(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 8))
    critic = Critic(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    of_generator, of_critic, losses = sgd(generator), sgd(critic), []
    for _ in range(10):
        for _ in range(critic_steps):
            of_critic.zero_grad()
            real, fake = torch.randn(32, 8), generator(torch.randn(32, 4)).detach()
            (first := F.softplus(critic(fake)).mean() + F.softplus(-critic(real)).mean()).backward()
            of_critic.step()
        of_generator.zero_grad()
        (second := F.softplus(-critic(generator(torch.randn(32, 4)))).mean()).backward()
        of_generator.step()
        losses.append((first + second).item())
    monitor.close()
    assert folders() == ["logs"] and summary()["steps"] == 10 * critic_steps
    assert {"Generator.1", "Critic.1"} <= monitor.snapshot.layers.keys() and not warned(monitor)
    assert critic_steps > 1 or recorded() == pytest.approx(losses)
    assert summary()["facts"]["backward_passes"] == {"made": 1, "reached_update": 1}


def each_made_in_turn(steps):
    for width in (16, 32, 64):
        train(model := network(width), sgd(model), steps)


def models_made_first(steps):
    for model in [network(width) for width in (16, 32, 64)]:
        train(model, sgd(model), steps)


def optimizers_made_first(steps):
    models = [network(width) for width in (16, 32, 64)]
    for model, optimizer in [(model, sgd(model)) for model in models]:
        train(model, optimizer, steps)


def one_model_initialized_again(steps):
    model = network()
    for _ in range(3):
        for layer in model[::2]:
            layer.reset_parameters()
        train(model, sgd(model), steps)


def each_updated_by_hand(steps):
    for width in (16, 32, 64):
        model = network(width)
        for _ in range(steps):
            model.zero_grad()
            loss_of(model).backward()
            list(map(with_data, model.parameters()))


@pytest.mark.parametrize(
    "program",
    [
        each_made_in_turn,
        models_made_first,
        optimizers_made_first,
        one_model_initialized_again,
        each_updated_by_hand,
    ],
)
def test_models_that_are_trained_one_after_another_each_have_a_run(program, capsys):
    with watch():
        program(7)
    assert folders() == ["logs", "logs/run_2", "logs/run_3"]
    assert [summary(folder)["steps"] for folder in folders()] == [7, 7, 7]
    assert [summary(folder)["findings"] for folder in folders()] == [[], [], []]
    assert capsys.readouterr().err.count("No fault found in 7 steps") == 3


def test_a_model_that_is_done_is_let_go_before_the_next_is_built():
    with watch():
        train(model := network(), sgd(model), 3)
        earlier = weakref.ref(model)
        del model
        nn.Linear(2, 2)
        gc.collect()
        assert earlier() is None


def test_a_new_optimizer_goes_on_with_the_same_run():
    with watch() as monitor:
        model = network()
        for _ in range(3):
            train(model, sgd(model), 5)
            network()  # As for a copy that is only evaluated.
        train(model, torch.optim.Adam(model.parameters()), 5)
    assert folders() == ["logs"] and len(recorded()) == 20 and not warned(monitor)
    assert recorded(name="learning_rate") == pytest.approx([0.1] * 15 + [0.001] * 5)
    assert monitor.snapshot.step == 16 and summary()["facts"]["optimizers"][0]["class"] == "Adam"


def test_a_probe_that_is_trained_now_and_then_leaves_the_main_run_whole():
    with watch():
        optimizer = sgd(model := network())
        for _ in range(2):
            train(model, optimizer, 6)
            train(probe := network(8), sgd(probe), 4)
        train(model, optimizer, 6)
    assert [summary(folder)["steps"] for folder in folders()] == [18, 4, 4]


def test_an_optimizer_for_the_wrong_model_is_found():
    with watch() as monitor:
        optimizer = sgd(model := network())
        model = network()
        train(model, optimizer, 5)
    assert warned(monitor)[:1] == ["not_optimized"] and folders() == ["logs"]


def test_an_earlier_optimizer_of_the_same_weights_is_left_out():
    train(model := network(), earlier := sgd(model), 3)
    optimizer = torch.optim.Adam(model.parameters())
    with watch():
        train(model, optimizer, 5)
    assert recorded(name="learning_rate") == pytest.approx([0.001] * 5)
    assert [x["class"] for x in summary()["facts"]["optimizers"]] == ["Adam"]
    assert nothing_is_attached(earlier)


def test_two_optimizers_that_take_turns_on_the_same_weights_are_both_followed():
    optimizers = [sgd(model := network()), torch.optim.Adam(model.parameters())]
    with watch():
        for _ in range(10):
            for optimizer in optimizers:
                train(model, optimizer)
    assert {x["class"] for x in summary()["facts"]["optimizers"]} == {"SGD", "Adam"}


def test_a_model_that_was_trained_before_the_watch_is_left_out():
    train(earlier := network(), of_earlier := sgd(earlier), 9)
    train(model := network(), optimizer := sgd(model), 9)
    with watch() as monitor:
        train(model, optimizer, 3)
    assert list(monitor.snapshot.layers) == ["1"] and recorded(
        name="learning_rate"
    ) == pytest.approx([0.1] * 3)
    assert nothing_is_attached(of_earlier)


def test_our_own_tools_are_no_runs(capsys):
    model, batch = network(), (torch.randn(64, 8), torch.arange(64) % 3)
    with watch():
        lg.diagnose(model, batch), lg.initialize(model, "auto", batch)
        lg.find_learning_rate(
            model, [batch] * 50, optimizer=lambda p, lr: torch.optim.SGD(p, lr), max_steps=300
        )
        loss_of(model).backward()  # Nor is a gradient that no update follows.
    assert not Path("logs").exists() and "lightning-glorot" not in capsys.readouterr().err


def test_many_short_runs_are_not_all_watched():
    with pytest.warns(RuntimeWarning, match="32 runs"), lg.watch() as monitor:
        for _ in range(40):
            train(model := network(), sgd(model), 1)
    assert len(monitor._runs) == 32


def test_a_cell_that_is_run_again_gives_a_new_run_and_a_last_word(capsys):
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance(user_ns=dict(globals()))
    try:
        for _ in range(2):
            shell.run_cell("monitor = lg.watch(); model = network(); optimizer = sgd(model)")
            for steps in (5, 10):
                shell.run_cell("train(model, optimizer, 5)").raise_error()
                assert capsys.readouterr().err.count(f"found in {steps} steps") == 1
        shell.run_cell("monitor.close()")
        assert "lightning-glorot" not in capsys.readouterr().err and nothing_is_attached()
    finally:
        shell.restore_sys_module_state()
        InteractiveShell.clear_instance()


def test_several_networks_that_are_updated_by_hand_are_one_run():
    encoder, decoder = nn.Sequential(nn.Linear(8, 16), nn.Tanh()), nn.Linear(16, 3)
    with watch():
        for _ in range(5):
            loss_of(lambda x: decoder(encoder(x))).backward()
            for weight in decoder.parameters():
                with_data(weight)
            encoder.zero_grad(), decoder.zero_grad()
    model = summary()["facts"]["model"]
    assert (summary()["steps"], model["weights"], model["moved"]) == (5, 144 + 51, 51)


def test_a_last_step_in_which_one_optimizer_rests_is_recorded():
    first, second = network(), network()
    with watch(nn.ModuleList([first, second]), optimizers := [sgd(first), sgd(second)]):
        for step in range(10):
            train(first, optimizers[0])
            train(second, optimizers[1], int(step % 5 == 0))
    assert len(recorded()) == 10
