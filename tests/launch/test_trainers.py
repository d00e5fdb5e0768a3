"""``glorot run`` on trainers that we did not write, against the same programs under ``python``."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import environment, python
from tests.observe.plain import recorded, summary

TRAINERS = Path(sys.prefix, "trainers")


@pytest.mark.slow
@pytest.mark.skipif(not TRAINERS.is_dir(), reason="needs the libraries that `make test` installs")
def test_the_weights_are_the_same_and_the_steps_and_losses_are_the_trainers_own():
    path = os.pathsep.join([environment()["PYTHONPATH"], str(TRAINERS)])
    program = "-m", "tests.launch.on_trainers"
    plain, watched = (
        python(*launcher, *program, PYTHONPATH=path)
        for launcher in ((), ("-m", "lightning_glorot", "run"))
    )
    found = json.loads(watched.stdout.splitlines()[-1])
    assert found == json.loads(plain.stdout.splitlines()[-1]) and "glorot" not in watched.stdout
    assert len(list(Path("glorot_logs").iterdir())) == len(found) == 11
    for number, (name, (_, steps, losses)) in enumerate(found.items()):
        folder = f"glorot_logs/version_{number}"
        assert summary(folder)["steps"] == len(recorded(folder)) == steps, name
        assert not losses or recorded(folder) == pytest.approx(losses, 1e-3), name
    assert summary(folder)["metrics"]["loss"] == losses[-1]
    assert "training goes on" not in watched.stderr
