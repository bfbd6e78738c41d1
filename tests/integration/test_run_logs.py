"""The log files of a run."""

import shutil

import pytest
from helpers.run_files import read_log_lines
from helpers.support import run_cli_in_process


@pytest.mark.parametrize("rank", [0, 1])
def test_rank_log_contains_each_line_once_with_a_timestamp_and_a_level(rank, uninterrupted_run):
    log_path = uninterrupted_run / f"logs/rank{rank}.log"
    assert read_log_lines(log_path)[-1] == "INFO Finished 12 steps"
    assert log_path.read_text().count("Finished 12 steps") == 1


def test_supervisor_log_includes_the_lines_logged_while_planning(run_directory_copy):
    shutil.rmtree(run_directory_copy / "logs")
    (run_directory_copy / "checkpoints/iter_0000012/.metadata").unlink()
    assert run_cli_in_process("train", "--run-dir", run_directory_copy, "--stop-at", 6) == 75
    lines = read_log_lines(run_directory_copy / "logs/supervisor.log")
    assert lines[:2] == ["INFO Skipping iter_0000012: .metadata is missing", "INFO Resuming from iter_0000006"]
    assert lines[-1] == "INFO The run is already at step 6"
