"""Report which worker is tokenizing which input split.

Each worker writes a status file in its temporary directory, and updates the modification time as a heartbeat.
"""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

WORK_DIRECTORY = ".work"
STATUS_FILE = "maker.json"
HEARTBEAT_TIMEOUT_SECONDS = 60


class WorkerStatus(TypedDict):
    """The contents of a status file, which `laoyao status --json` prints under `shards_being_made`."""

    input: str
    piece: int
    """The index of the input split."""
    host: str
    pid: int
    job: str | None
    """The Slurm job id."""


def publish_worker_status(temporary_directory: Path, input_path: Path, split_index: int) -> Path:
    """Write this process's status file in `temporary_directory`, and return its path."""
    status: WorkerStatus = {
        "input": str(input_path),
        "piece": split_index,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "job": os.environ.get("SLURM_JOB_ID"),
    }
    status_path = temporary_directory / STATUS_FILE
    status_path.write_text(json.dumps(status))
    return status_path


def list_active_workers(data_directory: Path) -> list[WorkerStatus]:
    """Return the status of each worker whose last heartbeat is within `HEARTBEAT_TIMEOUT_SECONDS`."""
    statuses = []
    for status_path in sorted(data_directory.glob(f"{WORK_DIRECTORY}/*/{STATUS_FILE}")):
        with suppress(OSError, ValueError):  # the worker is still writing the file, or has just deleted it
            if time.time() - status_path.stat().st_mtime < HEARTBEAT_TIMEOUT_SECONDS:
                statuses.append(json.loads(status_path.read_text()))
    return statuses
