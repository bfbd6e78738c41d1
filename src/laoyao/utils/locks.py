"""POSIX file locks. The kernel releases them when the owning process exits, so they never become stale."""

import fcntl
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from laoyao.errors import UserError

# `is_locked` briefly takes a shared lock, so one failed attempt does not imply that the lock has an owner.
LOCK_ATTEMPTS = 10
RETRY_DELAY_SECONDS = 0.05


@contextmanager
def acquire_lock(path: Path, error_message: str) -> Iterator[None]:
    """Lock `path` exclusively for the duration of the block.

    If another process owns the lock, raise `UserError(error_message)`, with its host name in place of `{host}`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        if not _lock_with_retries(file):
            file.seek(0)
            raise UserError(error_message.replace("{host}", file.read()))
        file.truncate(0)
        file.write(socket.gethostname())
        file.flush()
        yield


def is_locked(path: Path) -> bool:
    """Return whether another process has locked `path`.

    The lock's owner must not call this: closing any descriptor of the file releases the process's POSIX lock.
    """
    try:
        with path.open() as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def _lock_with_retries(file: TextIO) -> bool:
    """Try to lock `file` exclusively, and return whether that succeeded."""
    for _ in range(LOCK_ATTEMPTS):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            time.sleep(RETRY_DELAY_SECONDS)
        else:
            return True
    return False
