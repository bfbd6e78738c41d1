"""Tuning in real processes on the CPU. The Triton kernels run on the interpreter, some with planted faults."""

import json
import shutil
from unittest import mock

import psutil
import pytest
from helpers.support import (
    OLDEST,
    PROGRAMS,
    read_losses,
    run_cli,
    run_cli_error,
    run_cli_in_process,
    run_cli_json,
    start_cli,
    wait_for_process,
    wait_until,
)
from helpers.triton_recipe import INTERPRETER, TRITON_OVERRIDES, VOCAB_SIZE, write_small_data

from laoyao.config.tiles import TILE_CANDIDATES, TiledKernel
from laoyao.run.directory import RunDirectory
from laoyao.run.tuning import TrialState
from laoyao.train.tuning import runner

RECIPE_ARGUMENTS = ["tiny", *TRITON_OVERRIDES, f"model.vocab_size={VOCAB_SIZE}"]


def create_environment(directory, *planted_names):
    """Return the variables that select the interpreter, a cache in `directory` and the planted faults."""
    (directory / "site").mkdir(parents=True)
    shutil.copy(PROGRAMS / "planted_candidates.py", directory / "site/sitecustomize.py")
    return INTERPRETER | {
        "LAOYAO_CACHE_DIR": str(directory / "cache"),
        "PYTHONPATH": str(directory / "site"),
        "PLANTED_CANDIDATES": ",".join(planted_names),
    }


def set_environment(monkeypatch, environment):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    return write_small_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def tuned_runs(tmp_path_factory, small_data):
    """Two runs that start together, as trials of a sweep do. The second differs in a setting, and stops halfway."""
    directory = tmp_path_factory.mktemp("tuned")
    environment = create_environment(directory, "slow default loss", "wrong mlp", "crashing attention")
    arguments = ["train", *RECIPE_ARGUMENTS, "micro_batch_size=2", "tune=true", "train_iters=4"]
    arguments += ["--data", small_data, "--nproc", 2]
    finished = start_cli(*arguments, "--run-dir", directory / "finished", env=environment)
    stopped = start_cli(*arguments, "eval_iters=3", "--stop-at", 2, "--run-dir", directory / "stopped", env=environment)
    output = wait_for_process(finished).stderr + wait_for_process(stopped, status=75).stderr
    return directory, environment, output


def test_fastest_correct_candidate_is_selected_and_stored(tuned_runs):
    directory, _, _ = tuned_runs
    record = RunDirectory(directory / "finished").read_record()
    assert {trial.candidate.backend_name: trial.state for trial in record.tuning.trials} == {
        "torch": TrialState.PASSED,
        "torch + mlp": TrialState.INCORRECT,
        "torch + loss": TrialState.PASSED,
        "torch + loss + attention": TrialState.CRASHED,
    }
    assert record.recipe.kernels == ("loss",)
    assert record.tuning.tiles.keys() == {TiledKernel.CROSS_ENTROPY}
    assert record.tiles[TiledKernel.CROSS_ENTROPY] == record.tuning.tiles[TiledKernel.CROSS_ENTROPY]
    assert record.tiles[TiledKernel.CROSS_ENTROPY] in TILE_CANDIDATES[TiledKernel.CROSS_ENTROPY]


def test_each_dropped_candidate_has_a_reason_in_the_log(tuned_runs):
    directory, _, _ = tuned_runs
    log = (directory / "finished/logs/supervisor.log").read_text()
    assert "Dropped torch + mlp in fp32, micro-batch 2 (incorrect): the torch layers in fp32 differ" in log
    assert "(crashed): rank 1 was killed by SIGSEGV" in log
    assert "Selected for 2 x CPU: torch + loss in fp32, micro-batch 2" in log


def test_concurrent_runs_tune_once(tuned_runs):
    directory, _, output = tuned_runs
    assert output.count("Tuning took") == 1
    tunings = [RunDirectory(directory / name).read_record().tuning for name in ("finished", "stopped")]
    assert tunings[0] == tunings[1]


def test_tune_command_prints_the_cached_result(tuned_runs, small_data, monkeypatch, capsys):
    directory, environment, _ = tuned_runs
    set_environment(monkeypatch, environment)
    monkeypatch.setattr(runner, "RankGroup", mock.Mock(side_effect=AssertionError("nothing may be measured")))
    arguments = ["tune", "tiny", *TRITON_OVERRIDES, "micro_batch_size=2", "--data", small_data, "--nproc", 2]
    assert run_cli_json(capsys, *arguments) == RunDirectory(directory / "finished").read_record().tuning.to_dict()


def test_resume_is_exact_without_the_cache(tuned_runs, tmp_path):
    directory, _, _ = tuned_runs
    run = RunDirectory(shutil.copytree(directory / "stopped", tmp_path / "run"))
    record = run.read_record()
    output = run_cli("train", "--run-dir", run.path, env=create_environment(tmp_path)).stderr
    assert "Tuning" not in output
    assert run.read_record().recipe == record.recipe
    assert run.read_record().tiles == record.tiles
    assert read_losses(run.path) == read_losses(directory / "finished")


def test_explicit_kernel_that_is_incorrect_is_refused(small_data, tmp_path, monkeypatch):
    set_environment(monkeypatch, create_environment(tmp_path, "wrong mlp"))
    arguments = [*RECIPE_ARGUMENTS, "own_kernels=mlp", "tune=true", "--data", small_data]
    message = run_cli_error("train", *arguments, "--run-dir", tmp_path / "run")
    assert "no backend passed tuning; with torch + mlp in fp32" in message
    assert "linear_fc" in message
    assert not (tmp_path / "run/run.json").exists()


def test_hanging_candidate_is_dropped_and_its_processes_end(tmp_path, monkeypatch, capsys):
    set_environment(monkeypatch, create_environment(tmp_path, "hanging mlp"))
    monkeypatch.setattr(runner, "TRIAL_TIMEOUT_SECONDS", 25)
    children_before = set(psutil.Process().children())
    overrides = ["micro_batch_size=2", "chunked_loss=false", "document_masking=false"]  # only the MLP kernel applies
    tuning = run_cli_json(capsys, "tune", *RECIPE_ARGUMENTS, *overrides)
    assert [trial["state"] for trial in tuning["trials"]] == ["passed", "timed out"]
    assert tuning["selected"]["kernels"] == []
    assert set(psutil.Process().children()) <= children_before


def test_time_limit_skips_the_remaining_candidates(tmp_path, monkeypatch, capsys):
    set_environment(monkeypatch, create_environment(tmp_path))
    monkeypatch.setattr(runner, "TIME_LIMIT_SECONDS", 0)
    first_trial, *later_trials = run_cli_json(capsys, "tune", *RECIPE_ARGUMENTS)["trials"]
    assert first_trial["state"] == "passed"
    assert {trial["state"] for trial in later_trials} == {"skipped"}


def test_tuning_compares_fp8_with_bf16_on_the_oldest_release(tmp_path):
    arguments = ["tune", *RECIPE_ARGUMENTS, "precision=bf16", "micro_batch_size=2"]
    environment = OLDEST | {"LAOYAO_CACHE_DIR": str(tmp_path)}
    output = run_cli(*arguments, env=environment).stdout
    assert "On torch, precision=fp8 runs at" in output
    assert "Selected for 1 x CPU: torch in bf16" in output
    (cache_path,) = tmp_path.glob("tuning/*.json")
    bf16_trial, fp8_trial = json.loads(cache_path.read_text())["trials"]
    assert fp8_trial["gradient_error"] > 5 * bf16_trial["gradient_error"]


def test_run_can_be_inspected_and_stopped_while_it_tunes(small_data, tmp_path, capsys):
    run_directory = tmp_path / "run"
    arguments = [*RECIPE_ARGUMENTS, "tune=true", "--data", small_data, "--run-dir", run_directory]
    trainer = start_cli("train", *arguments, env=create_environment(tmp_path))
    wait_until(lambda: list(tmp_path.glob("cache/tuning/*.lock")), trainer)
    assert run_cli_json(capsys, "status", run_directory)["state"] == "preparing"
    assert run_cli_in_process("stop", run_directory) == 0
    assert "Stopped during tuning" in wait_for_process(trainer, status=75).stderr
    assert list(tmp_path.glob("cache/tuning/*.json")) == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["laoyao-2b", "model.layers=1200"], "the run's tensors need"),
        (["--run-dir", PROGRAMS], "is not a run directory"),
        (["tiny", "--data", PROGRAMS], str(PROGRAMS)),
    ],
    ids=["too large", "no run", "no shards"],
)
def test_tune_rejects_bad_input_before_it_measures(arguments, expected_message, tmp_path, monkeypatch):
    monkeypatch.setenv("LAOYAO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(runner, "RankGroup", mock.Mock(side_effect=AssertionError("nothing may be measured")))
    assert expected_message in run_cli_error("tune", *arguments)
