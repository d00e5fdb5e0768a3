"""The paper's other parts against independent computations, and the whole study after a kill."""

import copy
import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.svm import SVC
from torch.func import functional_call, jacrev
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_glorot as lg
from lightning_glorot.experiments import SVM, PretrainedMLP, ScaledRatesMLP, cost_surface, mcnemar
from lightning_glorot.experiments.paper.protocol import BUDGETS, DATA, trials
from lightning_glorot.experiments.paper.running import Plan
from lightning_glorot.experiments.paper.saved import Saved
from lightning_glorot.experiments.paper.search import Search
from lightning_glorot.experiments.paper.tables import ON_THE_PAGE
from lightning_glorot.experiments.paper.watch import unpack
from scripts import make_reproduction_page
from tests.cli.test_cli import glorot  # noqa: F401
from tests.helpers import FIXTURES, ROOT, environment, make_trainer
from tests.slurm import wait_until

SIZES = {"input_size": 4, "num_classes": 3, "hidden_sizes": [5, 6]}


@pytest.mark.parametrize(("only_first", "only_second"), [(0, 0), (1, 9), (30, 12), (7, 7)])
def test_mcnemar_is_the_binomial_tail(only_first, only_second):
    first = [1] * only_first + [0] * only_second + [1] * 20 + [0] * 50
    second = [0] * only_first + [1] * only_second + [1] * 20 + [0] * 50
    n = only_first + only_second
    tail = sum(math.comb(n, k) for k in range(min(only_first, only_second) + 1)) / 2**n
    assert mcnemar(first, second) == pytest.approx(min(1, 2 * tail))


def test_the_cost_surfaces_match_numpy():
    w, x, y = np.array([-1.0, 0.3, 2.0]), np.random.default_rng(0).normal(size=7), np.arange(7) % 2
    p = np.array([[(1 + np.tanh(b * np.tanh(a * x))) / 2 for b in w[:2]] for a in w])
    costs = {"quadratic": (p - y) ** 2, "cross_entropy": -np.log(np.where(y, p, 1 - p))}
    for name, cost in costs.items():
        found = cost_surface(name, *(torch.tensor(v).double() for v in (w, w[:2], x, y)))
        assert found.numpy() == pytest.approx(cost.mean(-1))


def test_pretraining_matches_the_gradient_written_out():
    model = PretrainedMLP(3, 0.1, 0.3, **SIZES).double()
    before, x = copy.deepcopy(model), torch.randn(10, 4).double()
    torch.manual_seed(1)
    model.pretrain([(x, None)])
    torch.manual_seed(1)
    for start, trained in zip(before.linears[:-1], model.linears, strict=False):
        w, b, c = start.weight.detach(), start.bias.detach(), 0
        for _ in range(3):
            masked = x * (torch.rand_like(x) >= 0.3)
            code = (masked @ w.T + b).tanh()
            residual = (code @ w + c - x) / len(x)
            delta = residual @ w.T * (1 - code**2)
            w = w - 0.1 * (code.T @ residual + delta.T @ masked)
            b, c = b - 0.1 * delta.sum(0), c - 0.1 * residual.sum(0)
        torch.testing.assert_close((trained.weight, trained.bias), (w, b))
        x = (x @ w.T + b).tanh()
    assert torch.equal(model.linears[-1].weight, before.linears[-1].weight)


@pytest.mark.parametrize("rates", ["hessian", "variance"])
def test_rates_for_each_parameter_match_dense_autograd(rates):
    model = ScaledRatesMLP(rates, 0.1, lr=0.5, **SIZES).double()
    x, y = torch.randn(7, 4).double(), torch.randint(3, (7,))
    named = dict(model.named_parameters())
    parts = jacrev(lambda parameters: functional_call(model, parameters, x))(named)
    jacobian, logits = (
        torch.cat([part.flatten(2) for part in parts.values()], 2).detach(),
        model(x).detach(),
    )
    gradients = torch.einsum("ncp,nc->np", jacobian, logits.softmax(1) - F.one_hot(y, 3))
    expected = d = gradients.var(0, correction=0)
    if rates == "hessian":
        outer = torch.autograd.functional.hessian(lambda z: F.cross_entropy(z, y), logits)
        expected = d = torch.einsum("ncp,ncmd,mdp->p", jacobian, outer, jacobian)
    torch.testing.assert_close(model.estimate(x, y), expected)

    d = d.sqrt() if rates == "variance" else d
    start = torch.nn.utils.parameters_to_vector(model.parameters())
    make_trainer(max_steps=1, precision="64-true").fit(model, DataLoader([(x, y)], batch_size=None))
    step = start - torch.nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(step, 0.5 * 1.1 / (d / d.mean() + 0.1) * gradients.mean(0))


def test_the_svm_is_scikit_learns():
    data = lg.ShapesetDataModule(300, train_size=300)
    (x, y), (test_x, test_y) = (
        next(iter(b)) for b in (data.train_dataloader(), data.test_dataloader())
    )
    expected = 1 - SVC(C=3, gamma="scale").fit(x.flatten(1), y).score(test_x.flatten(1), test_y)
    (found,) = make_trainer(limit_test_batches=1).test(SVM(c=3), data, verbose=False)
    assert found["test_error"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="finite"):
        make_trainer().test(SVM(), lg.ShapesetDataModule())


@pytest.mark.parametrize(
    ("ideal", "further", "chosen"),
    [
        (0.01, [], 0.01),
        (0.03, [0.09], 0.03),
        (0.001, [0.001, 0.00033], 0.001),
        (9, [0.09, 0.27], 0.27),
    ],
)
def test_the_search_goes_past_an_end_of_the_grid_and_ignores_the_test_error(ideal, further, chosen):
    budget = BUDGETS["laptop"]
    search = Search(trials(budget, ["Shapeset"])["Shapeset/Tanh"], budget, Path("study"))
    tuning, finals = search.so_far()
    while not finals:
        for run in tuning:
            error = abs(math.log(run.values["model.lr"] / ideal))
            error += run.values["data.pixels"] == "unit"
            run.record("finished", metrics={"val_error": error, "test_error": -error})
        tuning, finals = search.so_far()
    (final,) = finals
    assert [run.values["model.lr"] for run in tuning[6:]] == further
    assert final.values == {"data.pixels": "centered", "model.lr": chosen}
    assert final.steps == 250_000 and not tuning[0].config["trainer"]["limit_test_batches"]


def test_where_all_settings_are_at_chance_the_search_takes_the_middle_rate_on_centred_pixels():
    budget = BUDGETS["laptop"]
    search = Search(trials(budget, ["Shapeset"])["Shapeset/Sigmoid"], budget, Path("study"))
    for run in search.so_far()[0]:
        run.record("finished", metrics={"val_error": 0.9})
    assert search.so_far()[1][0].values == {"data.pixels": "centered", "model.lr": 1.0}


def test_the_smoke_budget_after_a_kill(glorot, capsys):  # noqa: F811
    args = ["reproduce", "glorot", "--budget", "smoke", "--out", "study"]
    with subprocess.Popen(
        [sys.executable, "-m", "lightning_glorot", *args, "--threads=2"], env=environment()
    ) as first:
        wait_until(lambda: first.poll() is not None or len([*Path().glob("study/runs/*.json")]) > 3)
        first.kill()
    early = {path: path.stat().st_mtime_ns for path in Path().glob("study/runs/*.json")}
    glorot(*args)
    assert early and all(path.stat().st_mtime_ns == time for path, time in early.items())
    devices = {json.loads(path.read_text())["device"] for path in early}
    assert all(device.endswith("threads: 2)") or device.startswith("cuda") for device in devices)
    assert "Left out: Small-ImageNet" in capsys.readouterr().out
    statuses = {json.loads(path.read_text())["status"] for path in Path().glob("study/runs/*.json")}
    assert statuses == {"finished"}

    saved, table = Saved(Path("study")), Path("study/table1.md").read_text()
    assert list(saved.results) == saved.trials
    assert saved.results["Shapeset/Tanh"]["command"].startswith("glorot ")
    assert saved.results["Shapeset/Tanh"]["device"].startswith(("cpu (", "cuda ("))
    mistakes = unpack(saved.recorded("Shapeset/Tanh N", "mistakes"))
    assert 100 * mistakes.mean() == pytest.approx(saved.errors("Shapeset/Tanh N")[0])
    assert f"{100 * mistakes.mean():.2f}" in table.splitlines()[5].split("|")[2]
    figures = sorted(Path("study").glob("*.png"))
    assert len(figures) == 12 and all(np.asarray(Image.open(path)).std() > 10 for path in figures)


def test_a_version_1_study_is_redrawn_without_training_and_marks_the_table(glorot):  # noqa: F811
    shutil.copytree(FIXTURES / "study_v1", "study")
    glorot("reproduce", "glorot", "--out=study", "--redraw")
    table = Path("study/table1.md").read_text()
    assert "| Tanh | – | 87.00 | – | – |" in table and "| Tanh N | – | **60.50** | – | – |" in table
    assert len([*Path("study").glob("*.png")]) == 12 and not Path("study/work").exists()


def test_the_published_results_are_those_that_the_protocol_chooses_and_no_others():
    folder, budget = ROOT / "results/glorot", BUDGETS["laptop"]
    saved, known = Saved(folder), trials(budget, list(DATA))
    assert saved.results
    for name in saved.results:
        finals = Search(known[name], budget, folder).so_far()[1]
        assert [r.name for r in finals if r.result()] == [r["run"] for r in saved.seeds(name)]
    assert {r["run"] for r in saved.every_result()} == {p.stem for p in folder.glob("runs/*")}


def test_the_tables_of_the_page_are_those_of_the_saved_results():
    text = make_reproduction_page.PAGE.read_text("utf-8")
    assert text == make_reproduction_page.page()
    assert all(table(Saved(ROOT / "results/glorot")) in text for table in ON_THE_PAGE.values())


def test_the_side_table_has_one_pixel_scaling_and_gives_the_spread_of_three_seeds(monkeypatch):
    side = (t for name, t in trials(BUDGETS["laptop"], []).items() if name.startswith("Side/"))
    assert {(*trial.grid["data.pixels"], trial.seeds) for trial in side} == {("centered", 3)}

    monkeypatch.setitem(BUDGETS, "smoke", budget := replace(BUDGETS["smoke"], side_seeds=3))
    for row, errors in (("Tanh", [0.5, 0.52, 0.57]), ("Tanh N", [0.4, 0.41, 0.42])):
        search = Search(trials(budget, [])[f"Side/{row}, depth 5"], budget, Path("study"))
        search.so_far()[0][0].record("finished", metrics={"val_error": 0})
        for run, error in zip(search.so_far()[1], errors, strict=True):
            run.record("finished", metrics={"val_error": 0, "test_error": error})
            assert run.config["trainer"]["callbacks"][-1]["class_path"].endswith("DirectUpdates")
    Plan("smoke", Path("study"), False, ["side/tanh*, depth 5"]).run(1, None)
    table = ON_THE_PAGE["side"](Saved(Path("study")))
    assert "| Depth 5 | 53.00 ± 3.61 | 0.03 | 41.00 ± 1.00 | 0.03 |" in table
    assert "| Depth 4 | – | – | – | – |" in table
    with pytest.raises(ValueError, match=r"No trial matches 'Sid'.*Side/Tanh, depth 1"):
        Plan("smoke", Path("study"), False, ["Sid"])


def test_the_cost_of_one_run_is_not_shared_among_the_cores():
    cost = Plan("laptop", Path("study"), False, ["*Sigmoid, depth 4"]).cost(8).splitlines()[0]
    assert "1 run and 3,000,000 updates" in cost and cost.endswith("hours on one core like this.")


def test_the_papers_budget_says_its_cost(glorot, capsys):  # noqa: F811
    glorot("reproduce", "glorot", "--budget=paper", "--dry-run")
    assert ",000,005 updates" in capsys.readouterr().out and not any(Path("figures").iterdir())
