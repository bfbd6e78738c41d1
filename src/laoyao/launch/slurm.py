"""Run jobs on SLURM. Jobs requeue themselves, so no process has to stay on the login node."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from laoyao.errors import UserError
from laoyao.launch.base import Launcher
from laoyao.launch.job import ClusterJob, JobGroups
from laoyao.utils.files import write_text
from laoyao.utils.logging import logger

ACTIVE_STATE_PREFIXES = (
    "PENDING",
    "RUNNING",
    "COMPLETING",
    "CONFIGURING",
    "SUSPENDED",
    "REQUEUE",
    "SIGNALING",
    "STOPPED",
)
# SLURM purges a job minutes after it ends, and squeue then fails with this message.
PURGED_JOB_MESSAGE = "Invalid job id"
INITIAL_POLL_SECONDS = 1.0
MAX_POLL_SECONDS = 30.0
POLL_BACKOFF_FACTOR = 1.1


def _get_job_id_path(job: ClusterJob) -> Path:
    return job.script_path.with_suffix(".id")


def read_job_id(job: ClusterJob) -> str | None:
    """Return the SLURM job ID of the latest submission of `job`, or None if it was never submitted."""
    path = _get_job_id_path(job)
    return path.read_text() if path.exists() else None


def query_task_states(job: ClusterJob) -> list[str]:
    """Return `<state> [<reason>]` from squeue for each task of `job`. The list is empty once SLURM has purged it."""
    job_id = read_job_id(job)
    if not job_id or not shutil.which("squeue"):
        return []
    output = _run_slurm_command("squeue", "--noheader", "--states=all", "--jobs", job_id, "--format=%T %r")
    return [line.removesuffix(" None") for line in output.splitlines()]


def is_active_state(task_state: str) -> bool:
    """Return whether a state from `query_task_states` means that the task is queued or running."""
    return task_state.startswith(ACTIVE_STATE_PREFIXES)


def query_accounting_state(job: ClusterJob) -> str:
    """Return the final state of a purged job from sacct, or an empty string if the cluster has no accounting."""
    job_id = read_job_id(job)
    if not job_id or not shutil.which("sacct"):
        return ""
    command = ["sacct", "--noheader", "--allocations", "--parsable2", "--format=State", "--jobs", job_id]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return output.partition("\n")[0]


def _run_slurm_command(*command: str, cwd: Path | None = None) -> str:
    """Run a SLURM client command and return its standard output."""
    # A job submitted from within an allocation would otherwise inherit that allocation's SLURM_ variables.
    environment = {
        name: value for name, value in os.environ.items() if name == "SLURM_CONF" or not name.startswith("SLURM_")
    }
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode != 0 and PURGED_JOB_MESSAGE not in result.stderr:
        raise UserError(f"{command[0]} failed: {' '.join(result.stderr.split())}")
    return result.stdout.strip()


def _escape_filename_pattern(path: Path) -> str:
    """Escape `path` for `sbatch --output`.

    SLURM expands `%` anywhere in the path, unless the path contains a backslash, which is then the escape character.
    """
    text = str(path)
    if "\\" in text:
        return text.replace("\\", "\\\\")
    return text.replace("%", "%%")


class SlurmLauncher(Launcher):
    """Submits job scripts with sbatch. The jobs outlive this process."""

    @property
    def runs_on_this_host(self) -> bool:
        return False

    def is_job_active(self, job: ClusterJob) -> bool:
        """Return whether squeue lists any task of `job` as queued or running."""
        return any(is_active_state(state) for state in query_task_states(job))

    def run_job(
        self, job: ClusterJob, environment: Mapping[str, str] | None = None, *, echo_output: bool = True
    ) -> None:
        """Submit `job` and poll until it ends. A stop request ends only the polling; a later call finds the job."""
        self._submit_job(job)
        poll_seconds = INITIAL_POLL_SECONDS
        while not self.stop_requested.wait(poll_seconds) and self.is_job_active(job):
            poll_seconds = min(POLL_BACKOFF_FACTOR * poll_seconds, MAX_POLL_SECONDS)

    def run_pipeline(self, job_groups: JobGroups) -> int:
        """Queue every job with a dependency on the previous group, and return 0 without waiting."""
        previous_job_ids: list[str] = []
        for jobs in job_groups:
            job_ids = [self._submit_job(job, previous_job_ids) for job in jobs]
            for job, job_id in zip(jobs, job_ids, strict=True):
                logger.info(f"{job.name} is job {job_id}; its log is {job.log_path}")
            previous_job_ids = job_ids
        return 0

    def _submit_job(self, job: ClusterJob, dependency_ids: Sequence[str] = ()) -> str:
        """Submit `job` unless it is already active, and return its job ID."""
        if self.is_job_active(job):
            return read_job_id(job) or ""
        self.write_script(job)
        options = ["--parsable", f"--output={_escape_filename_pattern(job.log_path)}"]
        if dependency_ids:
            options += [f"--dependency=afterok:{':'.join(dependency_ids)}", "--kill-on-invalid-dep=yes"]
        output = _run_slurm_command("sbatch", *options, job.script_path.name, cwd=job.directory)
        job_id = output.splitlines()[-1].partition(";")[0]  # the format is `<job ID>[;<cluster name>]`
        write_text(_get_job_id_path(job), job_id)
        return job_id
