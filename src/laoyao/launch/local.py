"""Run jobs in the foreground, as child processes."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from laoyao.launch.base import Launcher
from laoyao.launch.job import ClusterJob
from laoyao.utils.logging import logger

POLL_INTERVAL_SECONDS = 0.2


def run_script(
    script_path: Path,
    log_path: Path,
    get_pending_signal: Callable[[], signal.Signals | None],
    environment: Mapping[str, str],
    *,
    echo_output: bool,
) -> int:
    """Run a job script to completion, append its output to `log_path`, and return its exit status.

    `get_pending_signal` is polled while the script runs, and each signal that it returns is sent to the script.
    """
    script_environment = dict(os.environ)
    script_environment.pop("SLURM_JOB_ID", None)  # within an allocation, the script would use srun and requeue itself
    script_environment.update(environment)
    with log_path.open("ab") as log_writer, log_path.open(errors="replace") as log_reader:
        log_reader.seek(0, os.SEEK_END)
        process = subprocess.Popen(
            ["bash", script_path],
            env=script_environment,
            stdin=subprocess.DEVNULL,
            stdout=log_writer,
            stderr=log_writer,
            process_group=0,
        )
        try:
            while process.returncode is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_INTERVAL_SECONDS)
                if echo_output:
                    new_output = log_reader.read().strip("\n")
                    if new_output:
                        logger.info(new_output)
                pending_signal = get_pending_signal()
                if pending_signal is not None:
                    process.send_signal(pending_signal)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # if the script was killed, its command is still running
    return process.returncode


class LocalLauncher(Launcher):
    """Runs each job script on this machine and waits for it."""

    @property
    def runs_on_this_host(self) -> bool:
        return True

    def run_job(
        self, job: ClusterJob, environment: Mapping[str, str] | None = None, *, echo_output: bool = True
    ) -> None:
        """Run the script of `job`. A stop request sends it SIGTERM, which makes a trainer save and exit."""
        self.write_script(job)
        run_script(job.script_path, job.log_path, self._get_pending_signal, environment or {}, echo_output=echo_output)

    def _get_pending_signal(self) -> signal.Signals | None:
        return signal.SIGTERM if self.stop_requested.is_set() else None
