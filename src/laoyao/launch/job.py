"""A cluster job: one `laoyao` command, with its script, its log and its event file."""

from dataclasses import dataclass
from pathlib import Path

from laoyao.launch.events import EventType, JobEvent, JobState, read_events, read_last_error

Arguments = tuple[str | Path, ...]
"""Command-line arguments. Paths stay `Path` objects, so that launchers can translate and mount them."""


@dataclass(frozen=True)
class ClusterJob:
    """One `laoyao` command that a launcher runs."""

    name: str
    directory: Path
    """The `jobs/` directory of a run, which contains the script, the log and the event file."""
    stage: str = ""
    """The section of the cluster file whose resources the job requests."""
    arguments: Arguments = ()
    key: str = "-"
    """Identifies the command, its inputs and the preceding jobs. Only events recorded under this key apply."""
    input_paths: tuple[Path, ...] = ()
    """Local files and directories that the job reads. A launcher without a shared file system uploads them."""
    output_path: Path | None = None
    """If this path is missing, a finished job runs again."""
    stop_file: Path | None = None
    """Creating this file makes the command save and exit. A command without one is killed, and resumes later."""
    has_stop_step: bool = False
    """Whether the command has `--stop-at`, and is therefore expected to exit with its run unfinished."""

    @property
    def run_path(self) -> Path:
        return self.directory.parent

    @property
    def script_path(self) -> Path:
        return self.directory / f"{self.name}.sbatch"

    @property
    def log_path(self) -> Path:
        return self.directory / f"{self.name}.log"

    @property
    def events_path(self) -> Path:
        return self.directory / f"{self.name}.events"

    def read_events(self) -> list[JobEvent]:
        """Read the events recorded under the job's current key, oldest first."""
        return read_events(self.events_path, self.key)

    def read_last_event(self) -> JobEvent | None:
        """Read the latest event, or return None if the job has not started."""
        events = self.read_events()
        return events[-1] if events else None

    def read_state(self) -> JobState:
        """Derive the job's state from its latest event."""
        event = self.read_last_event()
        return event.resulting_state if event else JobState.NOT_STARTED

    def is_finished(self) -> bool:
        """Return whether the job has succeeded under its current key."""
        return self.read_state() is JobState.FINISHED

    def describe_state(self) -> str:
        """Return the latest event's message for display, followed by the command's error message if it failed."""
        event = self.read_last_event()
        if event is None:
            return "not started"
        if event.type is EventType.FAILED:
            error_message = read_last_error(self.log_path)
            if error_message is not None:
                return f"{event.message}: {error_message}"
        return event.message


JobGroups = list[list[ClusterJob]]
"""A pipeline. Its groups run in order, and the jobs within one group may run concurrently."""
