"""A real single-node SLURM cluster on the loopback interface, which runs for the duration of the tests."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from helpers.support import run_process, wait_until

REQUIRED_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
CONFIG_TEMPLATE = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=localhost NodeAddr=127.0.0.1 Port={node_port} CPUs=8
PartitionName=main Nodes=ALL Default=YES State=UP
"""


def find_free_port():
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_queue_empty(environment=None):
    """Return whether SLURM has no queued or running job."""
    return not run_process("squeue", "--noheader", env=environment).stdout


@contextlib.contextmanager
def run_slurm_cluster():
    """Start the daemons, and yield the environment variables that connect SLURM's commands to them."""
    if os.geteuid() != 0 or not all(map(shutil.which, REQUIRED_PROGRAMS)):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory_name, contextlib.ExitStack() as daemons:
        directory = Path(directory_name)
        environment = {"SLURM_CONF": str(_write_config(directory))}

        def start_daemon(*command):
            process = subprocess.Popen(
                command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            daemons.enter_context(process)
            daemons.callback(process.terminate)

        def is_node_idle():
            return run_process("sinfo", "--noheader", "--format=%T", env=environment, status=None).stdout == "idle\n"

        key_path = directory / "key"
        key_path.touch(0o600)
        key_path.write_bytes(os.urandom(128))
        start_daemon(
            "munged",
            "--foreground",
            "--force",
            f"--socket={directory / 'munge.socket'}",
            f"--key-file={key_path}",
            f"--pid-file={directory / 'munged.pid'}",
            f"--seed-file={directory / 'seed'}",
        )
        wait_until((directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_until(is_node_idle)
        try:
            yield environment
        finally:
            run_process("scancel", "--partition", "main", env=environment)
            wait_until(lambda: is_queue_empty(environment))


def _write_config(directory):
    config = CONFIG_TEMPLATE.format(
        directory=directory,
        host=socket.gethostname().partition(".")[0],
        user=getpass.getuser(),
        controller_port=find_free_port(),
        node_port=find_free_port(),
    )
    path = directory / "slurm.conf"
    path.write_text(config)
    return path
