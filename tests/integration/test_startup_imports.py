"""The commands that run on a login node start without importing torch."""

import sys

import pytest
from helpers.support import run_process


@pytest.mark.parametrize("command", ["--help", "plan --gpu H100", "status {run}", "blend {data}", "inspect {data}"])
def test_login_node_command_does_not_import_torch(command, uninterrupted_run, data_directory):
    arguments = [argument.format(run=uninterrupted_run, data=data_directory) for argument in command.split()]
    import_log = run_process(sys.executable, "-X", "importtime", "-m", "laoyao", *arguments).stderr
    assert "laoyao.cli" in import_log
    assert " torch\n" not in import_log
