"""The stored submission, and the job fields of `laoyao status`."""

import json
import os

import pytest
from helpers.shard_data import run_tokenize
from helpers.support import run_cli_in_process, run_cli_json

from laoyao.data import split_encoder
from laoyao.launch.submission import Submission, get_job_status
from laoyao.run.directory import RunDirectory


@pytest.fixture
def submitted_run(input_directory, tmp_path):
    run = RunDirectory(tmp_path / "run")
    options = ["--cluster", "local", "--corpus", input_directory / "corpus", "--data", tmp_path / "data"]
    assert run_cli_in_process("submit", "tiny", "seed=7", *options, "--run-dir", run.path, "--dry-run") == 0
    return run


def test_submission_file_uses_the_stored_spellings(submitted_run):
    record = json.loads(Submission.get_path(submitted_run).read_text())
    assert record["changes"] == {"seed": 7}
    assert list(record["jobs"]) == ["tokenize", "train", "export"]


@pytest.mark.parametrize(
    ("messages", "expected_state", "expected_requeues"),
    [
        ([], "not started", 0),
        (["started on node7"], "ended: killed, or out of our sight", 0),
        (["started on node7", "requeued"], "ended: killed, or out of our sight", 1),
        (["started on node7", "requeued", "started on node8", "finished"], "finished", 1),
        (["started on node7", "stopped before its time limit"], "stopped before its time limit", 0),
    ],
)
def test_status_reports_the_last_event(messages, expected_state, expected_requeues, submitted_run):
    key = Submission.read_from_run(submitted_run).job_keys["train"]
    (submitted_run.jobs / "train.events").write_text("".join(f"0\t{key}\t{message}\n" for message in messages))
    stage = get_job_status(submitted_run)["stages"]["train"]
    assert stage["state"] == expected_state
    assert stage["requeues"] == expected_requeues


def test_status_lists_active_tokenization_workers(submitted_run, input_directory, tmp_path, capsys, monkeypatch):
    statuses = []
    write_metadata = split_encoder.write_split_metadata

    def record_status_and_write(*arguments):
        statuses.append(get_job_status(submitted_run))
        return write_metadata(*arguments)

    monkeypatch.setattr(split_encoder, "write_split_metadata", record_status_and_write)
    run_tokenize(input_directory / "corpus" / "code", tmp_path / "data", input_directory / "tokenizer")
    (worker,) = statuses[0]["shards_being_made"]
    assert worker["pid"] == os.getpid()
    assert "/code/" in worker["input"]
    assert run_cli_json(capsys, "status", submitted_run.path)["shards_being_made"] == []
