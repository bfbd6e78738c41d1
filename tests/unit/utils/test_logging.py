"""Log lines on the terminal and in log files."""

import errno
import os
from pathlib import Path

import pytest
from helpers.run_files import read_log_lines

from laoyao.errors import UserError
from laoyao.utils.logging import NO_TERMINAL_PREFIX, LogFile, logger, redirect_output


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "logs" / "test.log"


def test_log_file_has_timestamps_and_levels_and_the_terminal_does_not(log_path, capfd):
    with LogFile(log_path) as log_file:
        log_file.start_writing()
        logger.info("50% done")
        logger.warning("low memory")
        logger.warning("restarting", extra=NO_TERMINAL_PREFIX)
    logger.info("after exit")
    assert read_log_lines(log_path) == ["INFO 50% done", "WARNING low memory", "WARNING restarting"]
    assert capfd.readouterr().err == "50% done\nWarning: low memory\nrestarting\nafter exit\n"


def test_log_file_buffers_lines_until_writing_starts(log_path):
    with LogFile(log_path, "node 1: ") as log_file:
        logger.info("planning")
        assert not log_path.parent.exists()
        log_file.start_writing()
        assert read_log_lines(log_path) == ["INFO node 1: planning"]


def test_log_file_is_not_created_by_an_error_before_writing_starts(log_path):
    with pytest.raises(UserError), LogFile(log_path):
        logger.info("planning")
        raise UserError("rejected")
    assert not log_path.parent.exists()


def test_log_file_records_a_user_error_without_printing_it(log_path, capfd):
    with pytest.raises(UserError), LogFile(log_path) as log_file:
        log_file.start_writing()
        raise UserError("gave up")
    assert read_log_lines(log_path) == ["ERROR gave up"]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("quiet", "expected_terminal_output"), [(False, "our line\n"), (True, "")])
def test_redirect_output_sends_only_our_lines_to_the_terminal(quiet, expected_terminal_output, log_path, capfd):
    with redirect_output(log_path, quiet=quiet), LogFile(log_path) as log_file:
        log_file.start_writing()
        os.write(2, b"library output\n")
        logger.info("our line")
    assert capfd.readouterr().err == expected_terminal_output
    assert log_path.read_text().startswith("library output\n")
    assert read_log_lines(log_path) == ["INFO our line"]
    assert log_path.read_text().count("our line") == 1


def test_logging_does_not_raise_if_the_disk_is_too_full_to_create_the_log(log_path, capfd, monkeypatch):
    def raise_disk_full(*_arguments, **_options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "mkdir", raise_disk_full)
    with redirect_output(log_path), LogFile(log_path) as log_file:
        log_file.start_writing()
        logger.info("still training")
    assert capfd.readouterr().err == "still training\n"
