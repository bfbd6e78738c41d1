"""Asynchronous saving through the real nvidia-resiliency-ext queue, and the first save of an attempt."""

import shutil
import signal
import sys

import psutil
import pytest
from helpers.support import (
    NEWEST_WITH_NVRX,
    OLDEST_WITH_NVRX,
    PROGRAMS,
    read_losses,
    read_metrics,
    run_cli,
    run_process,
    run_torchrun,
    start_cli,
    wait_for_process,
    wait_until,
)

from laoyao.checkpoint.directory import list_checkpoints
from laoyao.checkpoint.reader import read_storage_records
from laoyao.checkpoint.verification import find_damaged_record

LONG_RUN_ARGUMENTS = ["train", "tiny", "train_iters=100000", "save_interval=3", "max_epochs=1000", "max_restarts=0"]


def list_committed_steps(run_directory):
    checkpoints = list_checkpoints(run_directory / "checkpoints")
    return [
        checkpoint.step
        for checkpoint in checkpoints
        if checkpoint.is_committed and checkpoint.find_validation_error() is None
    ]


def list_writer_processes(supervisor):
    descendants = psutil.Process(supervisor.pid).children(recursive=True)
    return [process for process in descendants if "spawn_main" in " ".join(process.cmdline())]


def test_dead_or_hung_writer_loses_no_checkpoint(data_directory, tmp_path):
    overrides = ["train_iters=10", "save_interval=2", "keep_last_checkpoints=0", "hang_minutes=0.75"]
    run_torchrun(2, [PROGRAMS / "failing_writer.py"], tmp_path, data_directory, *overrides, env=OLDEST_WITH_NVRX)
    log = (tmp_path / "logs/rank1.log").read_text()
    assert "exited with status -9; saving synchronously" in log
    assert "exited with status -15; saving synchronously" in log
    assert "did not finish within 15 s; saving synchronously" in log
    assert list_committed_steps(tmp_path) == [2, 4, 6, 8, 10]
    for checkpoint in list_checkpoints(tmp_path / "checkpoints"):
        assert find_damaged_record(checkpoint.path) is None

    # Rank 0's writer process wrote this checkpoint, and rank 1 wrote its part a step later than it was staged.
    expected_losses = read_losses(tmp_path)
    for step in (8, 10):
        shutil.rmtree(tmp_path / f"checkpoints/iter_{step:07d}")
    run_cli("train", "--run-dir", tmp_path, env=OLDEST_WITH_NVRX)
    assert read_losses(tmp_path) == expected_losses


@pytest.mark.parametrize("release", [NEWEST_WITH_NVRX, OLDEST_WITH_NVRX], ids=["newest", "oldest"])
def test_signal_to_every_process_saves_the_last_step(release, data_directory, tmp_path):
    supervisor = start_cli(*LONG_RUN_ARGUMENTS, "--data", data_directory, "--run-dir", tmp_path, env=release)
    wait_until((tmp_path / ".saved").exists, supervisor)
    assert len(list_writer_processes(supervisor)) == 1
    for process in [*psutil.Process(supervisor.pid).children(recursive=True), supervisor]:
        process.send_signal(signal.SIGTERM)
    wait_for_process(supervisor, 75)
    assert list_committed_steps(tmp_path)[-1] == read_metrics(tmp_path)[-1]["step"]
    assert "Traceback" not in (tmp_path / "logs/rank0.log").read_text()


def test_unsupervised_writer_hangs_the_first_save(data_directory, tmp_path):
    """Bridge's writer needs CUDA, so here it exits immediately, and the rank waits for it with no timeout."""
    environment = OLDEST_WITH_NVRX | {"LAOYAO_WITHOUT_WORKAROUND": "supervise_checkpoint_writer"}
    arguments = [*LONG_RUN_ARGUMENTS, "hang_minutes=0.1", "--data", data_directory, "--run-dir", tmp_path]
    assert "the job has hung" in run_cli(*arguments, status=1, env=environment).stderr
    assert list_committed_steps(tmp_path) == []


def test_writer_does_not_outlive_a_killed_supervisor(data_directory, tmp_path):
    supervisor = start_cli(*LONG_RUN_ARGUMENTS, "--data", data_directory, "--run-dir", tmp_path, env=NEWEST_WITH_NVRX)
    wait_until((tmp_path / ".saved").exists, supervisor)
    (writer,) = list_writer_processes(supervisor)
    supervisor.kill()
    wait_for_process(supervisor, -signal.SIGKILL)
    wait_until(lambda: not writer.is_running() or writer.status() == psutil.STATUS_ZOMBIE)


def test_first_save_is_early_and_is_pruned_later(data_directory, tmp_path):
    command = [sys.executable, PROGRAMS / "first_save.py", tmp_path, data_directory, "intact"]
    output = run_process(*command, env=NEWEST_WITH_NVRX).stderr
    assert "Saved and verified iter_0000001" in output
    assert list_committed_steps(tmp_path) == [4]


def test_first_save_that_cannot_be_read_back_stops_the_run(data_directory, tmp_path):
    command = [sys.executable, PROGRAMS / "first_save.py", tmp_path, data_directory, "corrupt"]
    output = run_process(*command, status=1).stderr
    assert "the checkpoint of step 1 cannot be read back" in output
    assert list_committed_steps(tmp_path) == []


def test_verification_assigns_each_record_to_exactly_one_rank(run_directory_copy):
    checkpoint_directory = list_checkpoints(run_directory_copy / "checkpoints")[-1].path
    name, path, offset, length = max(read_storage_records(checkpoint_directory), key=lambda record: record[3])
    with path.open("r+b") as file:
        file.seek(offset + length // 2)
        file.write(b"damage")
    errors = [find_damaged_record(checkpoint_directory, rank, 3) for rank in range(3)]
    assert [error for error in errors if error] == [f"{name} in {path} fails its checksum"]
