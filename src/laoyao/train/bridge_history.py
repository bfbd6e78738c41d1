"""Reading the steps that plain Bridge trained from its TensorBoard files, as rows like those of metrics.jsonl."""

import itertools
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from laoyao.checkpoint.directory import list_checkpoints
from laoyao.run.directory import RunDirectory
from laoyao.run.record import RunRecord

EVENT_FILE_PATTERN = "events.out.tfevents.*"
METRIC_BY_TAG = {
    "lm loss": "loss",
    "grad-norm": "grad_norm",
    "learning-rate": "lr",
    "load_balancing_loss": "load_balancing_loss",
    "z_loss": "z_loss",
    "lm loss validation": "val_loss",
}
# Matches a known tag as protobuf encodes it, with a length prefix, so that other events need not be parsed.
ENCODED_TAG_PATTERN = re.compile(b"|".join(re.escape(bytes([len(tag)]) + tag.encode()) for tag in METRIC_BY_TAG))
# An event file is a sequence of TFRecords: the payload's length and a CRC, the payload, and another CRC.
RECORD_HEADER = struct.Struct("<QI")
RECORD_FOOTER_BYTES = 4
MAX_PERPLEXITY_EXPONENT = 80  # avoids an overflow for a diverged loss


class _Scalar(NamedTuple):
    step: int
    time: float
    metric: str
    value: float


def _list_configured_directories(run: RunDirectory) -> list[Path]:
    """Return the possible locations of the TensorBoard directory that Bridge's latest checkpoint names.

    The stored path is valid in the user's container, so on this host the run may be somewhere else.
    """
    for checkpoint in reversed(list_checkpoints(run.checkpoints)):
        if not checkpoint.is_committed and (checkpoint.path / "run_config.yaml").exists():
            logger_config = checkpoint.read_run_config().get("logger") or {}
            stored_path = Path(logger_config.get("tensorboard_dir") or "tensorboard")
            checkpoints_parent = run.checkpoints.resolve().parent
            return [run.path / stored_path.name, checkpoints_parent / stored_path.name, stored_path]
    return []


def _find_event_files(run: RunDirectory) -> list[Path]:
    """Return the run's event files, oldest first."""
    other_directories = sorted(path.parent for path in run.path.glob(f"*/{EVENT_FILE_PATTERN}"))
    for directory in [*_list_configured_directories(run), *other_directories]:
        paths = sorted(directory.glob(EVENT_FILE_PATTERN))  # their names begin with a timestamp
        if paths:
            return paths
    return []


def _read_scalars(path: Path) -> Iterator[_Scalar]:
    """Yield each scalar with a known tag. TensorBoard's reader would take minutes on a long run."""
    from tensorboard.compat.proto.event_pb2 import Event

    contents = path.read_bytes()
    offset = 0
    while offset + RECORD_HEADER.size <= len(contents):
        payload_length, _ = RECORD_HEADER.unpack_from(contents, offset)
        payload_start = offset + RECORD_HEADER.size
        payload_end = payload_start + payload_length
        offset = payload_end + RECORD_FOOTER_BYTES
        is_complete = offset <= len(contents)
        if is_complete and ENCODED_TAG_PATTERN.search(contents, payload_start, payload_end):
            event = Event.FromString(contents[payload_start:payload_end])
            for value in event.summary.value:
                if value.tag in METRIC_BY_TAG:
                    yield _Scalar(event.step, event.wall_time, METRIC_BY_TAG[value.tag], value.simple_value)


def _read_training_rows(path: Path, tokens_per_step: int) -> list[dict[str, float]]:
    """Return one row for each step that has a training loss in the event file."""
    rows_by_step: dict[int, dict[str, float]] = {}
    for step, time, metric, value in _read_scalars(path):
        row = rows_by_step.setdefault(step, {"step": step, "tokens": step * tokens_per_step, "time": time})
        row[metric] = value
    rows = [row for row in rows_by_step.values() if "loss" in row]
    for previous_row, row in itertools.pairwise(rows):
        elapsed_seconds = row["time"] - previous_row["time"]
        if elapsed_seconds > 0:
            row["tokens_per_second"] = (row["tokens"] - previous_row["tokens"]) / elapsed_seconds
    return rows


def read_bridge_rows(run: RunDirectory, record: RunRecord) -> list[dict[str, Any]]:
    """Return the steps that plain Bridge logged before the run was imported, or all if it has not been."""
    if record.bridge_import is None:
        return []
    last_step = record.bridge_import.step if record.attempts else math.inf
    rows: list[dict[str, Any]] = []
    for path in _find_event_files(run):
        file_rows = _read_training_rows(path, record.recipe.tokens_per_step)
        if file_rows:  # a restart from a checkpoint replaces the steps after that checkpoint
            rows = [row for row in rows if row["step"] < file_rows[0]["step"]]
        rows += [row for row in file_rows if row["step"] <= last_step]
    rows = list({row["step"]: row for row in rows}.values())  # a step's latest row wins
    for row in rows:
        if "val_loss" in row:
            perplexity = math.exp(min(row["val_loss"], MAX_PERPLEXITY_EXPONENT))
            row["validation"] = {"overall": {"loss": row["val_loss"], "ppl": perplexity}}
    return rows
