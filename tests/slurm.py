"""A real SLURM of one node, on loopback, from a scratch folder."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.helpers import free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdPort={node}
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)


@contextmanager
def cluster():
    """Yields the variables that point SLURM's commands at it."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd"))) or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Short, for the socket.
        host = socket.gethostname().partition(".")[0]
        ports = {"controller": free_port(), "node": free_port()}
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, **ports))
        (folder / "munge.key").write_bytes(os.urandom(128))
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        options = {"env": os.environ | variables, "text": True}

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.out").open("w"))
            daemon = stack.enter_context(
                subprocess.Popen(command, stdout=log, stderr=log, **options)
            )
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "-F", "-f", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        stack.callback(subprocess.run, ["scancel", "--partition=all"], **options)
        state = ["sinfo", "--noheader", "--format=%t"]
        wait_until(
            lambda: subprocess.run(state, capture_output=True, **options).stdout == "idle\n", 60
        )
        yield variables
