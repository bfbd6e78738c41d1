"""Reading the checkpoints and the logs of a run directory."""

import re

from laoyao.checkpoint.directory import list_checkpoints

LOG_LINE_PATTERN = re.compile(r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d{4} ((?:INFO|WARNING|ERROR) .*)$", re.MULTILINE)


def list_checkpoint_steps(run_directory):
    """Return the step of every checkpoint of a run, oldest first."""
    return [checkpoint.step for checkpoint in list_checkpoints(run_directory / "checkpoints")]


def read_log_lines(path):
    """Return `LEVEL message` for each line of a log that starts with our timestamp."""
    return LOG_LINE_PATTERN.findall(path.read_text())


def get_modification_times(directory):
    """Return the modification time of `directory` and of everything below it, by path."""
    return {path: path.stat().st_mtime_ns for path in [directory, *directory.rglob("*")]}
