"""The package's logger, and its two destinations: the terminal and log files.

Terminal lines go to standard error, so that standard output contains only results. They have no timestamp. Lines in a
log file have a timestamp and a level. Logging never raises on a full disk.
"""

import errno
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self, TextIO

from rich.console import Console

from laoyao.errors import UserError

# Values for the `extra` argument of a logging call.
NO_TERMINAL_PREFIX = {"show_level": False}  # the terminal line omits "Warning: "
LOG_FILE_ONLY = {"show_on_terminal": False}

TIMESTAMP_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
STDOUT_DESCRIPTOR = 1
STDERR_DESCRIPTOR = 2

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print the message, prefixed with its level if that is above INFO."""
        if not getattr(record, "show_on_terminal", True):
            return
        line = record.getMessage()
        if record.levelno > logging.INFO and getattr(record, "show_level", True):
            line = f"{record.levelname.capitalize()}: {line}"
        with suppress(OSError):  # a closed terminal must not end a long run
            _console.print(line, soft_wrap=True)


# Not from `logging.getLogger`: Bridge adds a filter that drops warnings to every logger that the manager knows.
logger = logging.Logger("laoyao", logging.INFO)
logger.addHandler(_TerminalHandler())


class LogFile(logging.Handler):
    """A context manager that appends the lines of `logger` to `path`, each with a timestamp, a level and `prefix`.

    Lines are buffered until `start_writing` is called, so that a rejected request creates no file.
    """

    def __init__(self, path: Path, prefix: str = "") -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s", TIMESTAMP_FORMAT))
        self._path = path
        self._is_writing = False
        self._buffered_lines: list[str] = []

    def __enter__(self) -> Self:
        logger.addHandler(self)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> None:
        if isinstance(error, UserError):  # the caller prints it on the terminal
            logger.error(str(error), extra=LOG_FILE_ONLY)
        logger.removeHandler(self)

    def start_writing(self) -> None:
        """Write the buffered lines, and from now on write each line as it is logged."""
        self._is_writing = True
        self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        """Format `record`, and write or buffer it."""
        self._buffered_lines.append(self.format(record) + "\n")
        self.flush()

    def flush(self) -> None:
        """Write the buffered lines if writing has started. Lines that cannot be written are dropped."""
        if not (self._is_writing and self._buffered_lines):
            return
        text = "".join(self._buffered_lines)
        self._buffered_lines = []
        # The file is opened for each write, so logging continues once a full disk has free space again.
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)


def get_console() -> Console:
    """Return the console that terminal lines and progress bars currently go to."""
    return _console


@contextmanager
def redirect_output(log_path: Path, *, quiet: bool = False) -> Iterator[None]:
    """Append this process's standard output and standard error, including that of C code, to `log_path`.

    The lines of `logger` still reach the terminal, unless `quiet` is set.
    """
    global _console
    previous_console = _console
    with ExitStack() as open_files:
        log_file = open_files.enter_context(_open_for_appending(log_path))
        original_stdout = open_files.enter_context(_duplicate_descriptor(STDOUT_DESCRIPTOR))
        original_stderr = open_files.enter_context(_duplicate_descriptor(STDERR_DESCRIPTOR))
        console_file = log_file if quiet else original_stderr  # a quiet console is no terminal, so it draws no bars
        _console = Console(file=console_file, quiet=quiet, markup=False, highlight=False, emoji=False)
        _set_standard_streams(log_file, log_file)
        try:
            yield
        finally:
            _set_standard_streams(original_stdout, original_stderr)
            _console = previous_console


def _open_for_appending(path: Path) -> TextIO:
    """Open `path`, or the null device if the disk has no space to create it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return Path(os.devnull).open("a")


@contextmanager
def _duplicate_descriptor(descriptor: int) -> Iterator[TextIO]:
    stream = os.fdopen(os.dup(descriptor), "w")
    try:
        yield stream
    finally:
        with suppress(OSError):  # closing flushes, and the stream may be a file on a full disk
            stream.close()


def _set_standard_streams(stdout: TextIO, stderr: TextIO) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # a full disk is reported by the code that needs the space
            stream.flush()
    os.dup2(stdout.fileno(), STDOUT_DESCRIPTOR)
    os.dup2(stderr.fileno(), STDERR_DESCRIPTOR)
