"""Helpers that run the command line and other processes, and read and write test files."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from laoyao.cli import main
from laoyao.utils.files import read_rows

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests" / "programs"
SHARED = ROOT.parent / "shared" / "data"
# Environment variables that select a Megatron release, and optionally NVRx for asynchronous checkpoint saves.
OLDEST = {"PYTHONPATH": str(ROOT / ".tools" / "oldest")}
NEWEST_WITH_NVRX = {"PYTHONPATH": str(ROOT / ".tools/nvrx-newest")}
OLDEST_WITH_NVRX = {"PYTHONPATH": f"{OLDEST['PYTHONPATH']}:{ROOT / '.tools/nvrx-oldest'}"}
RELEASES = [pytest.param({}, id="newest"), pytest.param(OLDEST, id="oldest")]
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the shared data directory is absent")

PROCESS_TIMEOUT_SECONDS = 600
CONDITION_TIMEOUT_SECONDS = 300


def start_process(*command, env=None, **options):
    """Start `command` with its output captured as text. `env` adds variables, and `options` are passed to `Popen`."""
    if env == OLDEST and not Path(OLDEST["PYTHONPATH"]).exists():
        pytest.fail("the oldest releases are not installed: run `bash scripts/setup.sh dev`")
    environment = os.environ | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(list(map(str, command)), env=environment, **options)


def wait_for_process(process, status=0):
    """Wait for `process`, assert that its exit status is `status` unless that is None, and return its result."""
    try:
        stdout, stderr = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    finally:
        process.kill()
    if status is not None:
        assert process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_process(*command, status=0, **options):
    """Run `command` to completion. See `start_process` and `wait_for_process`."""
    return wait_for_process(start_process(*command, **options), status)


def start_cli(*arguments, **options):
    """Start `laoyao` in a subprocess."""
    return start_process(sys.executable, "-m", "laoyao", *arguments, **options)


def run_cli(*arguments, status=0, **options):
    """Run `laoyao` in a subprocess, and assert its exit status and that it printed no traceback."""
    result = wait_for_process(start_cli(*arguments, **options), status)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_torchrun(rank_count, program, *arguments, **options):
    """Run `program`, a list with a script or with `-m` and a module, on `rank_count` local ranks."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return run_process(*torchrun, "--nproc-per-node", rank_count, *program, *arguments, **options)


def run_cli_in_process(*arguments):
    """Run `laoyao` in this process, to save its startup time. Return the exit status, or the message of an error."""
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def run_cli_error(*arguments):
    """Run `laoyao` in this process, assert that it fails with a one-line error, and return the message."""
    message = run_cli_in_process(*arguments)
    assert isinstance(message, str), message
    assert message.startswith("Error: "), message
    assert "\n" not in message, message
    return message


def run_cli_json(capsys, *arguments, status=0):
    """Run `laoyao` with `--json` in this process, assert its exit status, and return the parsed output."""
    capsys.readouterr()
    assert run_cli_in_process(*arguments, "--json") == status
    return json.loads(capsys.readouterr().out)


def read_metrics(run_directory):
    """Return the rows of a run's `metrics.jsonl`."""
    return list(read_rows(run_directory / "metrics.jsonl"))


def read_losses(run_directory):
    """Return a run's training loss at each step."""
    return [row["loss"] for row in read_metrics(run_directory)]


def write_parquet(path, **columns):
    """Write `columns` as a Parquet file with row groups of 500 rows, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=500)
    return path


def write_jsonl(path, rows):
    """Write `rows` as a JSONL file, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def wait_until(condition, process=None, interval_seconds=0.01):
    """Poll until `condition()` is true. Fail on a timeout, or if `process` exits first."""
    deadline = time.monotonic() + CONDITION_TIMEOUT_SECONDS
    while not condition():
        if process is not None:
            assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, f"the condition is still false after {CONDITION_TIMEOUT_SECONDS} s"
        time.sleep(interval_seconds)
