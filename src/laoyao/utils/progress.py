"""A progress bar on a terminal, and periodic log lines elsewhere."""

import time
from contextlib import suppress

from rich import progress

from laoyao.utils.logging import LOG_FILE_ONLY, get_console, logger

LOG_INTERVAL_SECONDS = 5.0


class ProgressBar:
    """A context manager that shows how much of `total` is completed, in any unit."""

    def __init__(self, title: str, total: float, completed: float = 0) -> None:
        self._title = title
        self._total = total
        self._last_log_time = 0.0
        self._bar = progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            console=get_console(),
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
        )
        self._task_id = self._bar.add_task("", total=total, completed=int(completed))

    def __enter__(self) -> "ProgressBar":
        if get_console().is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if get_console().is_terminal:
            with suppress(OSError):
                self._bar.stop()

    def update(self, completed: float, detail: str) -> None:
        """Set the completed amount and the text after the bar. The text is logged periodically and on completion."""
        is_terminal = get_console().is_terminal
        if is_terminal:
            self._bar.update(self._task_id, completed=completed, description=detail)
        now = time.monotonic()
        if completed >= self._total or now - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.info(f"{self._title} {detail}", extra=LOG_FILE_ONLY if is_terminal else None)
