"""Job events and job states, and the only parser of event files and job logs.

A job script appends one line to its event file for each event: `<Unix time>\\t<job key>\\t<message>`. It also prints
`<job name>: <message>` to its log. The start of a message identifies its type. These prefixes are a stored format:
existing event files contain them, and scripts that an earlier release queued will still write them.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from pathlib import Path

ERROR_PREFIX = "Error: "
"""The prefix of the line that a `laoyao` command prints when it fails."""
LOG_TAIL_BYTES = 8192


class EventType(StrEnum):
    """The type of a job event. Each value is the prefix of its messages, and the parser tries them in this order."""

    STARTED = "started"
    REQUEUED = "requeued"
    FINISHED = "finished"
    FAILED = "failed"
    TIME_LIMIT_REACHED = "stopped before its time limit"
    """The job exited in order to continue in a new attempt, and no scheduler requeues it."""
    STOPPED = "stopped"
    UNKNOWN = ""


class JobState(Enum):
    """The state of a job according to its last event."""

    NOT_STARTED = auto()
    IN_PROGRESS = auto()
    """Started or requeued. A job that was killed records no further event, so it stays in this state."""
    FINISHED = auto()
    STOPPED = auto()
    """Exited unfinished but without an error, so it can be resumed."""
    FAILED = auto()


_STATE_AFTER_EVENT = {
    EventType.STARTED: JobState.IN_PROGRESS,
    EventType.REQUEUED: JobState.IN_PROGRESS,
    EventType.FINISHED: JobState.FINISHED,
    EventType.FAILED: JobState.FAILED,
    EventType.TIME_LIMIT_REACHED: JobState.STOPPED,
    EventType.STOPPED: JobState.STOPPED,
    EventType.UNKNOWN: JobState.FAILED,
}
_ATTEMPT_START_MARKER = f": {EventType.STARTED} on "


@dataclass(frozen=True)
class JobEvent:
    """One line of an event file."""

    type: EventType
    message: str

    @property
    def resulting_state(self) -> JobState:
        return _STATE_AFTER_EVENT[self.type]

    @property
    def detail(self) -> str:
        """The message without the prefix of its type, such as `on node7` for `started on node7`."""
        return self.message.removeprefix(self.type).strip()


def parse_event(message: str) -> JobEvent:
    """Classify an event message by its prefix."""
    event_type = next(event_type for event_type in EventType if message.startswith(event_type))
    return JobEvent(event_type, message)


def read_events(events_path: Path, job_key: str) -> list[JobEvent]:
    """Read the events recorded under `job_key`, oldest first. Malformed lines are skipped."""
    if not events_path.exists():
        return []
    events = []
    for line in events_path.read_text("utf-8", "replace").splitlines():
        match line.split("\t"):
            case [_, key, message] if key == job_key:
                events.append(parse_event(message))
    return events


def read_last_error(log_path: Path) -> str | None:
    """Return the last error message, without its prefix, that a job's latest attempt printed to its log."""
    if not log_path.exists():
        return None
    with log_path.open("rb") as log_file:
        log_file.seek(max(0, log_path.stat().st_size - LOG_TAIL_BYTES))
        log_tail = log_file.read().decode(errors="replace")
    _, _, attempt_output = log_tail.rpartition(_ATTEMPT_START_MARKER)
    for line in reversed(attempt_output.splitlines()):
        if line.startswith(ERROR_PREFIX):
            return line.removeprefix(ERROR_PREFIX)
    return None
