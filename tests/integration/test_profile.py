"""`laoyao profile` on real runs."""

import gzip
import json
from pathlib import Path

from helpers.support import (
    read_losses,
    run_cli,
    run_cli_in_process,
    run_cli_json,
    start_cli,
    wait_for_process,
    wait_until,
)

from laoyao.run.directory import RunDirectory
from laoyao.run.profile import read_profile


def test_live_run_is_profiled_and_survives_a_failed_profile(data_directory, tmp_path, capsys):
    run = RunDirectory(tmp_path / "run")
    arguments = ["tiny", "train_iters=100000", "--data", data_directory, "--run-dir", run.path, "--nproc", 2]
    trainer = start_cli("train", *arguments)
    try:
        wait_until(run.heartbeat.exists, trainer)
        run.profiles.touch()  # a file, where the trainer needs a directory
        assert "could not write the profile" in run_cli_in_process("profile", run.path, "--steps", 1)
        run.profiles.unlink()
        profile = run_cli_json(capsys, "profile", run.path, "--steps", 2)
    finally:
        run_cli_in_process("stop", run.path)
    wait_for_process(trainer, status=75)

    assert profile["step_count"] == 2
    assert profile["collectives"]["allreduce"] >= 1
    milliseconds = {kernel["name"]: kernel["ms"] for kernel in profile["kernels"]}
    assert milliseconds["aten::mm"] > 0
    assert list(milliseconds.values()) == sorted(milliseconds.values(), reverse=True)
    trace_path = Path(profile["trace"])
    trace = json.loads(gzip.decompress(trace_path.read_bytes()))
    assert "aten::mm" in {event.get("name") for event in trace["traceEvents"]}
    assert "aten::mm" in trace_path.with_name("profile.txt").read_text()


def test_request_waits_for_the_next_start_and_changes_no_loss(uninterrupted_run, run_directory_copy):
    run = RunDirectory(run_directory_copy)
    (run.checkpoints / "iter_0000012").rename(run.path / "removed")
    assert run_cli_in_process("profile", run.path, "--steps", 20) == 0
    run_cli("train", "--run-dir", run.path)

    profile = read_profile(run.profiles / "step_0000009")  # after the resume from step 6 and two warm-up steps
    assert profile.step_count == 4
    assert not run.profile_request.exists()
    assert read_losses(run.path) == read_losses(uninterrupted_run)
