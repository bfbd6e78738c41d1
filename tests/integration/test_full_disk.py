"""Training and logging on a small tmpfs that runs out of space."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest
from helpers.run_files import list_checkpoint_steps, read_log_lines
from helpers.support import run_cli

from laoyao.train.prepare import TrainRequest, prepare_run
from laoyao.utils.logging import LogFile, logger, redirect_output

pytestmark = pytest.mark.root


@contextmanager
def mount_tmpfs(directory, byte_count):
    command = ["mount", "-t", "tmpfs", "-o", f"size={byte_count}", "tmpfs", directory]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


def test_full_disk_loses_no_checkpoint(uninterrupted_run, tmp_path):
    run_bytes = sum(path.stat().st_size for path in uninterrupted_run.rglob("*"))
    with mount_tmpfs(tmp_path, run_bytes + 2**21):
        run_directory = shutil.copytree(uninterrupted_run, tmp_path / "run")
        arguments = ["train_iters=13", "keep_last_checkpoints=1", "--nproc", 1]
        assert "is full" in run_cli("train", "--run-dir", run_directory, *arguments, status=1).stderr

        subprocess.run(["mount", "-o", f"remount,size={3 * run_bytes}", tmp_path], check=True)
        _, step = prepare_run(TrainRequest(run_directory), 1)
        assert step == 12
        assert list_checkpoint_steps(run_directory) == [6, 12]


@pytest.mark.parametrize("quiet", [False, True])
def test_logging_continues_after_the_disk_was_full(quiet, tmp_path):
    disk_bytes = 2**16
    log_path = tmp_path / "logs/rank0.log"
    with mount_tmpfs(tmp_path, disk_bytes):
        (tmp_path / "large_file").write_bytes(bytes(disk_bytes))
        with redirect_output(log_path, quiet=quiet), LogFile(log_path) as log_file:
            log_file.start_writing()
            logger.info("while full")
            (tmp_path / "large_file").unlink()
            logger.info("after space was freed")
        assert read_log_lines(log_path) == ["INFO after space was freed"]
