"""The model, its costs and its checkpoints."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_glorot import MLP, ShapesetDataModule, VarianceScaling
from tests.helpers import FIXTURES, make_trainer


@pytest.mark.parametrize("loss", ["cross_entropy", "quadratic"])
def test_logged_loss_and_error_match_numpy(loss):
    model = MLP(6, 3, [5, 4], activation="softsign", loss=loss)
    x, y = torch.randn(23, 2, 3), torch.randint(3, (23,))
    z = x.flatten(1).double().numpy()
    for linear in model.linears:
        s = z @ linear.weight.detach().numpy().T + linear.bias.detach().numpy()
        z = s / (1 + abs(s))
    p, target = np.exp(s) / np.exp(s).sum(1, keepdims=True), np.eye(3)[y]
    cost = -target * np.log(p) if loss == "cross_entropy" else (p - target) ** 2 / 2
    (found,) = make_trainer().test(model, DataLoader(TensorDataset(x, y), 10), verbose=False)
    expected = {"test_loss": cost.sum(1).mean(), "test_error": (s.argmax(1) != y.numpy()).mean()}
    assert found == pytest.approx(expected)


def save(model):
    trainer = make_trainer(limit_val_batches=0)
    trainer.fit(model, ShapesetDataModule())
    trainer.save_checkpoint("model.ckpt", weights_only=False)


def test_objects_survive_a_checkpoint_or_are_asked_for():
    model = MLP(1024, 9, np.array([4, 4]), nn.PReLU(), VarianceScaling("out", np.float64(2.0)))
    assert model.activations[0].weight is not model.activations[1].weight
    save(model)
    with pytest.raises(ValueError, match=r"PReLU.*activation=\.\.\."):
        MLP.load_from_checkpoint("model.ckpt", weights_only=True)
    loaded = MLP.load_from_checkpoint("model.ckpt", weights_only=True, activation=nn.PReLU())
    x = torch.rand(3, 1024)
    assert torch.equal(loaded(x), model(x)) and loaded.hparams.init["init_args"]["fan"] == "out"


def test_a_version_1_checkpoint_opens_and_resumes():
    path = FIXTURES / "mlp_v1.ckpt"
    model = MLP.load_from_checkpoint(path, weights_only=True, map_location="cpu")
    assert model.hparams.hidden_sizes == [2] and model.linears[1].bias.any()
    trainer, data = make_trainer(max_steps=5, limit_val_batches=0), ShapesetDataModule()
    trainer.fit(model, data, ckpt_path=path, weights_only=True)
    assert data.state_dict()["batches"] == 5


def test_a_later_version_is_refused():
    checkpoint = torch.load(FIXTURES / "mlp_v1.ckpt", weights_only=True)
    torch.save({**checkpoint, "lightning_glorot_version": 2}, "later.ckpt")
    with pytest.raises(ValueError, match="Upgrade"):
        MLP.load_from_checkpoint("later.ckpt", weights_only=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_sizes": [8, -1]}, "hidden_sizes"),
        ({"hidden_sizes": 8}, "a list like"),
        ({"hidden_sizes": [10**6] * 2}, "number of weights"),
        ({"activation": "swish"}, "Choose from: sigmoid"),
        ({"loss": "mse"}, "cross_entropy, quadratic"),
        ({"lr": float("nan")}, "lr"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        MLP(4, 3, **options)


@pytest.mark.parametrize(
    ("sizes", "message"), [((784, 9), "input_size=1024"), ((1024, 5), "9 classes")]
)
def test_data_that_does_not_fit_is_refused_before_training(sizes, message):
    with pytest.raises(ValueError, match=message):
        make_trainer().fit(MLP(*sizes, [4]), ShapesetDataModule())
