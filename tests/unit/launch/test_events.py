"""Event files and job logs. The messages are literals, because existing files and queued scripts contain them."""

import pytest

from laoyao.launch.events import EventType, JobState, parse_event
from laoyao.launch.job import ClusterJob


@pytest.mark.parametrize(
    ("message", "expected_type", "expected_state"),
    [
        ("started on node7", EventType.STARTED, JobState.IN_PROGRESS),
        ("requeued", EventType.REQUEUED, JobState.IN_PROGRESS),
        ("finished", EventType.FINISHED, JobState.FINISHED),
        ("failed in the set-up lines", EventType.FAILED, JobState.FAILED),
        ("failed with status 1", EventType.FAILED, JobState.FAILED),
        ("stopped before its time limit", EventType.TIME_LIMIT_REACHED, JobState.STOPPED),
        ("stopped: cancelled, preempted or out of time", EventType.STOPPED, JobState.STOPPED),
        ("stopped by itself after 3 s, too soon to be requeued", EventType.STOPPED, JobState.STOPPED),
        ("finis", EventType.UNKNOWN, JobState.FAILED),
    ],
)
def test_stored_message_is_classified(message, expected_type, expected_state):
    event = parse_event(message)
    assert event.type is expected_type
    assert event.resulting_state is expected_state


def test_job_ignores_other_keys_and_malformed_lines(tmp_path):
    job = ClusterJob("train", tmp_path, key="new")
    job.events_path.write_text("1\told\tfinished\n2\tnew\n")
    assert job.read_state() is JobState.NOT_STARTED


@pytest.mark.parametrize(
    ("attempt_output", "expected_description"),
    [("Error: first\nError: last\n", "failed with status 1: last"), ("Killed\n", "failed with status 1")],
)
def test_failed_job_reports_only_its_latest_attempt(attempt_output, expected_description, tmp_path):
    job = ClusterJob("train", tmp_path, key="key")
    job.events_path.write_text("1\tkey\tfailed with status 1\n")
    job.log_path.write_text(f"train: started on a\nError: earlier attempt\ntrain: started on b\n{attempt_output}")
    assert job.describe_state() == expected_description
