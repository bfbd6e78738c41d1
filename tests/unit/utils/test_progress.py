"""Progress lines in log files."""

import io

from helpers.run_files import read_log_lines
from rich.console import Console

from laoyao.utils import progress
from laoyao.utils.logging import LogFile


def test_progress_bar_on_a_terminal_logs_only_to_the_file(tmp_path, capfd, monkeypatch):
    terminal = Console(file=io.StringIO(), force_terminal=True)
    monkeypatch.setattr(progress, "get_console", lambda: terminal)
    with LogFile(tmp_path / "test.log") as log_file, progress.ProgressBar("step", 2) as bar:
        log_file.start_writing()
        bar.update(2, "2/2")
    assert read_log_lines(tmp_path / "test.log") == ["INFO step 2/2"]
    assert capfd.readouterr().err == ""
