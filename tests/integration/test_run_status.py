"""`laoyao status`."""

import json
import os

from helpers.support import run_cli

from laoyao.run.directory import RunDirectory


def test_status_reports_a_locked_run_without_progress_as_stalled(run_directory_copy):
    run = RunDirectory(run_directory_copy)
    record = json.loads(run.record_file.read_text())
    record["attempts"][-1]["time"] = 0
    run.record_file.write_text(json.dumps(record))
    os.utime(run.heartbeat, (1, 1))
    assert run_cli("status", run.path).stdout.startswith("finished: step 12 of 12")
    with run.acquire_lock():
        assert run_cli("status", run.path).stdout.startswith("stalled")
