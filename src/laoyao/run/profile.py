"""Profiles of a run's training steps: the request file that starts one, and the files of the result."""

import time
from pathlib import Path

from pydantic import Field

from laoyao.config.schema import Schema
from laoyao.errors import UserError
from laoyao.run.directory import RunDirectory
from laoyao.utils.files import read_record, write_record
from laoyao.utils.formatting import format_table

SUMMARY_FILE = "profile.json"
TABLE_FILE = "profile.txt"
TRACE_FILE = "trace.json.gz"
TABLE_ROW_COUNT = 25
TABLE_NAME_LENGTH = 80
POLL_INTERVAL_SECONDS = 0.2


class ProfileRequest(Schema):
    """The contents of a run's request file."""

    step_count: int
    after_step: int = 0


class KernelTiming(Schema):
    """A GPU kernel, or without a GPU an operator. The figures are means per step."""

    name: str
    calls: float
    milliseconds: float = Field(alias="ms")


class Profile(Schema):
    """The summary of some consecutive steps on rank 0. Times and counts are means per step."""

    first_step: int
    step_count: int
    step_milliseconds: float
    """The wall time, which includes the profiler's overhead."""
    kernels: tuple[KernelTiming, ...]
    """The slowest first."""
    collectives: dict[str, float]
    host_synchronizations: dict[str, float]
    """The CUDA calls in which the host waits for the GPU."""

    def format_report(self) -> str:
        """Return the table of time by kernel, followed by the counts."""
        total_milliseconds = sum(kernel.milliseconds for kernel in self.kernels)
        rows = [
            [
                kernel.name[:TABLE_NAME_LENGTH],
                f"{kernel.calls:g}",
                f"{kernel.milliseconds:.1f}",
                f"{kernel.milliseconds / total_milliseconds:.1%}",
            ]
            for kernel in self.kernels[:TABLE_ROW_COUNT]
        ]
        last_step = self.first_step + self.step_count - 1
        lines = [
            f"Steps {self.first_step:,} to {last_step:,} on rank 0: {self.step_milliseconds:,.0f} ms each, "
            f"and {total_milliseconds:,.0f} ms of kernel time",
            format_table(["kernel", "calls per step", "ms per step", "share"], rows),
            f"Collectives per step: {_format_counts(self.collectives)}",
            f"Host synchronizations per step: {_format_counts(self.host_synchronizations)}",
        ]
        return "\n".join(lines)


def _format_counts(counts: dict[str, float]) -> str:
    return ", ".join(f"{count:g} {name}" for name, count in counts.items()) or "none"


def write_profile_request(run: RunDirectory, request: ProfileRequest) -> None:
    """Ask the run's trainer, or the next one that starts, for a profile."""
    write_record(run.profile_request, request.to_dict())


def read_profile_request(run: RunDirectory) -> ProfileRequest | None:
    """Return the pending request, if there is one."""
    if not run.profile_request.exists():
        return None
    return ProfileRequest.from_dict(read_record(run.profile_request), run.profile_request)


def get_profile_directory(run: RunDirectory, first_step: int) -> Path:
    """Return the directory of the profile that starts at `first_step`."""
    return run.profiles / f"step_{first_step:07d}"


def read_profile(directory: Path) -> Profile:
    """Return the summary in a profile's directory."""
    return Profile.from_dict(read_record(directory / SUMMARY_FILE), directory / SUMMARY_FILE)


def _get_modification_times(run: RunDirectory) -> set[tuple[int, Path]]:
    return {(path.stat().st_mtime_ns, path.parent) for path in run.profiles.glob(f"step_*/{SUMMARY_FILE}")}


def request_profile(run: RunDirectory, step_count: int) -> Path | None:
    """Request a profile of the next `step_count` steps, wait for it, and return its directory.

    If no trainer is running, or it exits first, this returns None and the request stays for the next start.
    """
    run.read_record()  # raises if this is not a run directory
    earlier_profiles = _get_modification_times(run)
    write_profile_request(run, ProfileRequest(step_count=step_count))
    while run.profile_request.exists() and run.is_in_use():
        time.sleep(POLL_INTERVAL_SECONDS)
    new_profiles = _get_modification_times(run) - earlier_profiles
    if new_profiles:
        _, directory = max(new_profiles)
        return directory
    if run.profile_request.exists():
        return None
    raise UserError(f"the trainer could not write the profile; see {run.get_log_path(0)}")
