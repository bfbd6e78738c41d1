"""Leases that divide tokenization work among processes and hosts.

A lease only prevents duplicate work: two processes that do the same task write the same bytes.
"""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from flufl.lock import Lock, NotLockedError, TimeOutError

from laoyao.data.worker_status import STATUS_FILE, WORK_DIRECTORY, publish_worker_status

LEASE_DURATION = timedelta(seconds=10)
LEASE_ACQUIRE_TIMEOUT = timedelta(milliseconds=1)  # with a timeout of 0, flufl.lock never breaks an expired lease


@dataclass(frozen=True)
class Lease:
    """The right to work on one task, and a directory for its temporary files."""

    temporary_directory: Path
    lock: Lock | None

    def send_heartbeat(self) -> None:
        """Mark this worker as active and renew the lease. A lost lease is not an error."""
        with contextlib.suppress(NotLockedError, FileNotFoundError):
            os.utime(self.temporary_directory / STATUS_FILE)
            if self.lock is not None:
                self.lock.refresh()


@dataclass(frozen=True)
class LeaseRequest:
    """A task to lease. `input_path` and `split_index` describe it in `laoyao status`."""

    data_directory: Path
    key: str
    input_path: Path
    split_index: int
    use_lock: bool


def run_with_lease[T](request: LeaseRequest, function: Callable[[Lease], T]) -> T | None:
    """Return the result of `function`, or None if another process has the lease or has just finished the task."""
    work_prefix = request.data_directory / WORK_DIRECTORY / request.key
    work_prefix.parent.mkdir(exist_ok=True)
    lock = None
    if request.use_lock:
        lock = Lock(f"{work_prefix}.claim", lifetime=LEASE_DURATION)
        try:
            lock.lock(timeout=LEASE_ACQUIRE_TIMEOUT)
        except TimeOutError:
            return None
        except FileNotFoundError:  # the process that finished the task has deleted its lease files
            return None

    temporary_directory = Path(f"{work_prefix}.{uuid.uuid4().hex}")
    temporary_directory.mkdir()
    try:
        publish_worker_status(temporary_directory, request.input_path, request.split_index)
        return function(Lease(temporary_directory, lock))
    except OSError:
        if temporary_directory.exists():
            raise
        return None  # while this process was suspended, another finished the task and deleted the temporary files
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        if lock is not None:
            with contextlib.suppress(FileNotFoundError):
                lock.unlock(unconditionally=True)


def delete_work_files(data_directory: Path, completed_keys: Collection[str] | None) -> None:
    """Delete the leases and temporary directories that killed workers left for `completed_keys`, or for any task."""
    for path in data_directory.glob(f"{WORK_DIRECTORY}/*"):
        if completed_keys is not None and path.name.partition(".")[0] not in completed_keys:
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
