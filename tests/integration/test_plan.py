"""The planner with real data, real measurements and a real out-of-memory failure."""

import shutil

import pytest
from helpers.support import PROGRAMS, read_losses, run_cli, run_cli_error, run_cli_json

from laoyao.bench import memory
from laoyao.run.directory import RunDirectory


def test_plan_with_data_caps_epochs(capsys, data_directory):
    plan = run_cli_json(capsys, "plan", "tiny", "train_iters=2000", "--data", data_directory)
    category = plan["categories"]["english_web"]
    assert category["epochs"] == pytest.approx(4, abs=0.01)
    assert category["share"] < category["asked"]


def test_train_rejects_oversized_model_before_writing(data_directory, tmp_path):
    message = run_cli_error("train", "laoyao-2b", "model.experts=1200", "--data", data_directory, "--run-dir", tmp_path)
    assert "the largest part is the optimizer" in message
    assert not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("loss_overrides", ["", "chunked_loss=false micro_batch_size=4"])
def test_memory_estimate_is_slightly_above_measured_peak(loss_overrides):
    case = "1 compile=false precision=fp32 model.layers=2 model.moe_layers=[1] model.vocab_size=20000 seq_length=512"
    (result,) = memory.run_benchmark([f"{case} {loss_overrides}"])
    assert result["ratio"] >= 1
    assert result["ratio"] <= 1.15


def test_out_of_memory_restarts_with_smaller_micro_batch(data_directory, tmp_path):
    site_directory = tmp_path / "site"
    site_directory.mkdir()
    shutil.copy(PROGRAMS / "scarce_memory.py", site_directory / "sitecustomize.py")
    run_directory = tmp_path / "run"
    overrides = ["train_iters=3", "global_batch_size=4", "model.layers=12", "seq_length=512"]
    options = ["--data", data_directory, "--run-dir", run_directory]

    result = run_cli("train", "tiny", *overrides, *options, env={"PYTHONPATH": str(site_directory)})

    assert "ran out of memory: the largest part is" in result.stderr
    assert "micro_batch_size=2 fits" in result.stderr
    assert RunDirectory(run_directory).read_record().recipe.micro_batch_size == 2
    assert len(read_losses(run_directory)) == 3
