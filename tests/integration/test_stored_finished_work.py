"""Work that an earlier format version finished still counts as finished.

Its keys depend on paths and modification times, so each sample is restored to the directory in which it was created.
"""

import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
from helpers.support import ROOT, run_cli_in_process, run_cli_json

from laoyao.train.prepare import TrainRequest, plan_run

SAMPLE_DIRECTORY = Path("/tmp/laoyao-stored-v1")
MODIFICATION_TIME = 1_700_000_000
STAGES = ["tokenize", "train", "export", "eval"]


@pytest.fixture(params=["v1", "v2"])
def sample_directory(request, monkeypatch):
    """Version 2 stores only the files that differ from version 1's."""
    with SAMPLE_DIRECTORY.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        shutil.rmtree(SAMPLE_DIRECTORY, ignore_errors=True)
        for version in sorted({"v1", request.param}):
            shutil.copytree(ROOT / "tests/stored" / version / "finished", SAMPLE_DIRECTORY, dirs_exist_ok=True)
        if request.param == "v2":
            shutil.rmtree(SAMPLE_DIRECTORY / "evals/model-e8070631")
        for path in SAMPLE_DIRECTORY.rglob("*"):
            os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))
        monkeypatch.chdir(SAMPLE_DIRECTORY)
        yield SAMPLE_DIRECTORY
        shutil.rmtree(SAMPLE_DIRECTORY)


def list_pending_stages(capsys, *overrides):
    capsys.readouterr()
    assert run_cli_in_process("submit", *overrides, "--run-dir", "run", "--dry-run") == 0
    return [Path(line).stem for line in capsys.readouterr().out.splitlines()]


def test_finished_submission_stays_finished(sample_directory, capsys):
    assert list_pending_stages(capsys) == []
    assert list_pending_stages(capsys, "recipe.toml", "--mix", "mix.toml") == []
    states = {name: stage["state"] for name, stage in run_cli_json(capsys, "status", "run")["stages"].items()}
    assert states == dict.fromkeys(STAGES, "finished")


def test_setting_added_by_a_later_release_reruns_nothing(sample_directory, capsys):
    list_pending_stages(capsys)
    path = sample_directory / "run/jobs/submission.json"
    submission = json.loads(path.read_text())
    del submission["recipe"]["hang_minutes"]
    path.write_text(json.dumps(submission))
    assert list_pending_stages(capsys) == []


def test_changed_setting_reruns_training_and_later_stages(sample_directory, capsys):
    assert list_pending_stages(capsys, "train_iters=3") == STAGES[1:]


def test_changed_corpus_reruns_every_stage(sample_directory, capsys):
    (sample_directory / "corpus/math/b.jsonl").write_text('{"text": "1 plus 1 is 2."}\n')
    assert list_pending_stages(capsys) == STAGES


def test_finished_sweep_runs_no_trial(sample_directory, capsys):
    options = ["--data", "data", "--heldout", "heldout.jsonl", "--out", "sweep"]
    assert run_cli_in_process("sweep", "run", "sweep.toml", *options) == 0
    assert [trial.name for trial in (sample_directory / "sweep/trials").iterdir()] == ["0000"]
    assert run_cli_json(capsys, "sweep", "summary", "sweep")["states"] == {"complete": 1}


def test_finished_evaluation_scores_no_item(sample_directory, capfd):
    (result_directory,) = (sample_directory / "evals").iterdir()
    assert run_cli_in_process("eval", "--model-dir", "model", "--data", "heldout.jsonl", "--samples", 0) == 0
    assert "4 of 4 items were scored before" in capfd.readouterr().err
    assert list((sample_directory / "evals").iterdir()) == [result_directory]


def test_changed_default_does_not_reach_a_stored_run(sample_directory):
    def plan_own_kernels(*overrides):
        request = TrainRequest(Path("run"), "recipe.toml", overrides)
        return plan_run(request, 1).record.requested_recipe.own_kernels

    assert plan_own_kernels() is False
    assert plan_own_kernels("own_kernels=auto") == "auto"
