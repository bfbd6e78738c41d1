"""Real runs on data that has a validation split, and that is tokenized again while a run depends on it."""

import shutil

import pytest
from helpers.shard_data import read_texts, run_tokenize, write_texts
from helpers.support import read_losses, read_metrics, run_cli, run_cli_error, run_cli_in_process, run_cli_json

from laoyao.config import Mix

OVERRIDES = ["train_iters=6", "eval_interval=3", "eval_iters=1"]


@pytest.fixture(scope="module")
def work_directory(build_once, input_directory):
    """`raw/`, its shards in `data/`, and a sweep whose one trial ran uninterrupted and without a held-out set."""

    def run_sweep(directory):
        for category, count in (("math", 1000), ("web", 1500), ("rare", 200)):
            write_texts(directory / f"raw/{category}/a.jsonl", [f"{category} {n} is {n * n}" for n in range(count)])
        run_tokenize(directory / "raw", directory / "data", input_directory / "tokenizer", heldout=False)
        (directory / "sweep.toml").write_text('recipe = { extends = "tiny" }\n[parameters]\noptimizer.lr = [1e-3]')
        options = ["--data", directory / "data", "--out", directory / "sweep"]
        run_cli("sweep", "run", directory / "sweep.toml", *OVERRIDES, *options)

    return build_once("validation_split", run_sweep)


def test_sweep_ranks_on_the_split_without_a_heldout_set(work_directory, data_directory, capsys):
    last_row = read_metrics(work_directory / "sweep/trials/0000")[-1]
    assert "validation" not in last_row
    assert list(last_row["split_validation"]) == ["overall", "math", "web"]
    (point,) = run_cli_json(capsys, "sweep", "summary", work_directory / "sweep")["points"]
    assert point["loss"] == last_row["split_loss"]
    options = ["--data", data_directory, "--out", work_directory / "refused"]
    assert "has no validation split" in run_cli_error("sweep", "run", work_directory / "sweep.toml", *options)


def test_run_resumes_on_its_own_shards_and_reports_both_sets(work_directory, input_directory, tmp_path, capsys):
    raw_directory = shutil.copytree(work_directory / "raw", tmp_path / "raw")
    data_directory = tmp_path / "data"
    run_tokenize(raw_directory, data_directory, input_directory / "tokenizer", heldout=False)
    trial_directory = work_directory / "sweep/trials/0000"
    # The held-out set has the split's own `math` documents, so the two losses must agree.
    math_texts = [text for text in read_texts(data_directory, "validation_shards") if text.startswith("math")]
    options = ["--data", data_directory, "--heldout", write_texts(tmp_path / "heldout.jsonl", math_texts)]
    run_directory = tmp_path / "run"
    command = ["train", trial_directory / "jobs/recipe.toml", *options, "--run-dir", run_directory]
    log = run_cli(*command, "--stop-at", 2, status=75).stderr
    assert "was not checked against" in log
    assert "has no documents of rare" in log

    write_texts(raw_directory / "web/a.jsonl", ["another corpus"])
    run_tokenize(raw_directory, data_directory, mix=Mix.from_dict({"categories": {"web": 1, "math": 9, "rare": 1}}, ""))
    assert len(run_cli_json(capsys, "reclaim", data_directory)["kept"]) == 1
    log = run_cli("train", "--run-dir", run_directory).stderr
    assert "continues on exactly the shards" in log
    assert read_losses(run_directory) == read_losses(trial_directory)

    last_row = read_metrics(run_directory)[-1]
    assert last_row["split_loss"] == pytest.approx(read_metrics(trial_directory)[-1]["split_loss"], rel=1e-4)
    assert last_row["val_loss"] == pytest.approx(last_row["split_validation"]["math"]["loss"], rel=1e-4)
    assert run_cli_json(capsys, "status", run_directory)["split_validation"]["loss"] == last_row["split_loss"]
    assert run_cli_in_process("report", run_directory, "--out", tmp_path / "report.html") == 0
    page = (tmp_path / "report.html").read_text()
    assert "Validation split loss by category" in page
    assert "a.jsonl" in page
