"""Decisions of the supervisor that need no worker."""

import signal

import pytest

from laoyao.errors import UserError
from laoyao.run.directory import RunDirectory
from laoyao.train.failures import Failure, FailureKind
from laoyao.train.prepare import TrainRequest
from laoyao.train.supervisor import Supervisor, launch_training
from laoyao.train.worker_environment import get_node_layout


def test_rejected_request_creates_no_log(tmp_path):
    with pytest.raises(UserError, match="a new run needs --data"):
        launch_training(TrainRequest(tmp_path, "tiny"), 1)
    assert not (tmp_path / "logs").exists()


def test_out_of_memory_after_a_stop_signal_is_not_retried(tmp_path, monkeypatch):
    def run_attempt():
        signal.raise_signal(signal.SIGUSR1)
        return Failure(FailureKind.OUT_OF_MEMORY, "step 1 ran out of memory")

    supervisor = Supervisor(RunDirectory(tmp_path), 1, get_node_layout())
    monkeypatch.setattr(supervisor, "_run_attempt", run_attempt)
    previous_handler = signal.getsignal(signal.SIGUSR1)
    assert supervisor.run_workers() == 75
    assert signal.getsignal(signal.SIGUSR1) == previous_handler
