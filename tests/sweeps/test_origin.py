"""What a result says about where it comes from, in a real repository."""

import subprocess
from pathlib import Path

from lightning_glorot.sweeps import origin


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


def test_the_commit_is_dirty_after_a_change_of_code_but_not_of_results(monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    monkeypatch.setattr("sys.argv", ["main.py", "sweep", "my file.yaml"])
    out, code = Path("résultats"), Path("model.py")
    assert origin.of_command(out) == {"command": "glorot sweep 'my file.yaml'", "commit": None}
    out.mkdir()
    for path in (out / "index.json", code):
        path.write_text("1")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "Start")
    (out / "index.json").write_text("2")
    assert origin.of_command(out)["commit"] == git("rev-parse", "HEAD")
    code.write_text("2")
    assert origin.of_command(out)["commit"] == git("rev-parse", "HEAD") + "-dirty"
