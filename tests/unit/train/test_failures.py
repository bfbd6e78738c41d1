"""Classifying the exit statuses of failed workers."""

import signal
from pathlib import Path

import pytest

from laoyao.run.exit_codes import EXIT_CRASH, EXIT_OUT_OF_MEMORY, EXIT_USER_ERROR
from laoyao.train.failures import FailedWorker, Failure, FailureKind, classify_failure


def create_failed_workers(*exit_statuses):
    return [
        FailedWorker(rank, exit_status, f"error {rank}", Path(f"rank{rank}.log"))
        for rank, exit_status in enumerate(exit_statuses)
    ]


@pytest.mark.parametrize(
    ("exit_statuses", "expected"),
    [
        ((-signal.SIGKILL, EXIT_USER_ERROR), Failure(FailureKind.USER_ERROR, "error 1")),
        ((EXIT_CRASH, EXIT_OUT_OF_MEMORY), Failure(FailureKind.OUT_OF_MEMORY, "error 1")),
        ((EXIT_CRASH, -signal.SIGKILL), Failure(FailureKind.KILLED, "rank 1 was killed by SIGKILL")),
        ((EXIT_CRASH, EXIT_CRASH), Failure(FailureKind.CRASH, "rank 0 failed with error 0 (see rank0.log)")),
    ],
)
def test_classify_failure_selects_the_root_cause(exit_statuses, expected):
    assert classify_failure(create_failed_workers(*exit_statuses), has_heartbeat=True, node_count=1) == expected


@pytest.mark.parametrize(("node_count", "expected"), [(1, False), (2, True)])
def test_crash_during_startup_is_retryable_only_on_several_nodes(node_count, expected):
    failure = classify_failure(create_failed_workers(EXIT_CRASH), has_heartbeat=False, node_count=node_count)
    assert failure.kind.is_retryable == expected
