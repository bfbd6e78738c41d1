"""`laoyao submit` and `laoyao sweep run` on a real SLURM cluster."""

import json

import pytest
from helpers.cluster_files import INJECTED_FILE, METACHARACTER_NAME, write_cluster_file, write_python_stub
from helpers.slurm import is_queue_empty, run_slurm_cluster
from helpers.support import read_losses, run_cli, run_cli_error, run_cli_in_process, run_process, wait_until

from laoyao.launch.submission import get_job_status
from laoyao.run.directory import RunDirectory

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def slurm_environment():
    with run_slurm_cluster() as environment:
        yield environment


@pytest.fixture(autouse=True)
def connect_to_slurm(slurm_environment, monkeypatch):
    for name, value in slurm_environment.items():
        monkeypatch.setenv(name, value)


def get_stage_field(run_directory, field):
    stages = get_job_status(RunDirectory(run_directory))["stages"]
    return {name: stage[field] for name, stage in stages.items()}


def wait_for_final_states(run_directory):
    wait_until(is_queue_empty, interval_seconds=0.5)
    return get_stage_field(run_directory, "state")


def test_pipeline_survives_a_requeue(input_directory, heldout_path, tmp_path):
    data_root = tmp_path / METACHARACTER_NAME
    run_directory = data_root / "runs" / METACHARACTER_NAME
    cluster_path = write_cluster_file(tmp_path, "tokenize.tasks = 2", setup=["echo 'setting up'"], partition="main")
    train_arguments = ["tiny", "train_iters=40", "eval_interval=20", "--heldout", heldout_path]
    corpus_options = ["--corpus", input_directory / "corpus", "--tokenizer", input_directory / "tokenizer"]
    run_cli("submit", *train_arguments, *corpus_options, "--cluster", cluster_path, "--run-dir", run_directory)
    assert "dependency" in get_stage_field(run_directory, "state")["eval"]
    job_ids = get_stage_field(run_directory, "job")
    assert list(job_ids) == ["tokenize", "train", "export", "eval"]

    wait_until(lambda: read_losses(run_directory))
    run_process("scancel", "--batch", "--signal=USR1", job_ids["train"])  # as SLURM does before the time limit
    assert "other settings" in run_cli_error("submit", "train_iters=50", "--run-dir", run_directory)
    assert run_cli_in_process("submit", "--run-dir", run_directory) == 0  # must not queue the active jobs again
    assert set(wait_for_final_states(run_directory).values()) == {"finished"}
    assert get_stage_field(run_directory, "job") == job_ids
    assert get_stage_field(run_directory, "requeues")["train"] == 1
    assert 0 < RunDirectory(run_directory).read_record().attempts[1].step < 40
    assert (run_directory / "jobs/train.log").read_text().count("setting up") == 2
    assert json.loads((run_directory / "evals/final/summary.json").read_text())["step"] == 40

    reference_run = tmp_path / "uninterrupted"
    (data_directory,) = data_root.glob("data-*")
    run_cli("train", *train_arguments, "--data", data_directory, "--run-dir", reference_run)
    assert read_losses(run_directory) == read_losses(reference_run)
    assert "Every stage has finished" in run_cli("submit", "--run-dir", run_directory).stderr
    assert "requeued 1 times" in run_cli("status", run_directory).stdout
    assert not list(tmp_path.rglob(INJECTED_FILE))


@pytest.mark.parametrize(
    ("bash_code", "cluster_settings", "expected_state", "expected_requeues"),
    [
        ("exit 75", {}, "too soon to be requeued", 0),
        ("exit 75", {"least_seconds": 0, "max_requeues": 1}, "max_requeues (1) is reached", 1),
        ("echo 'Error: the disk is full'; exit 1", {"least_seconds": 0}, "failed with status 1: the disk is full", 0),
        ("touch {stop_file}; exit 75", {"least_seconds": 0}, "laoyao stop asked for it", 0),
        ("trap 'exit 75' TERM; scancel $SLURM_JOB_ID; sleep 60 & wait", {"least_seconds": 0}, "cancelled", 0),
        ("exit 0", {"setup": ["false"]}, "failed in the set-up lines", 0),
    ],
)
def test_job_is_not_requeued(bash_code, cluster_settings, expected_state, expected_requeues, data_directory, tmp_path):
    run_directory = tmp_path / "run"
    python_stub = write_python_stub(tmp_path, bash_code.format(stop_file=run_directory / "STOP"))
    cluster_path = write_cluster_file(tmp_path, python=python_stub, **cluster_settings)
    options = ["--data", data_directory, "--cluster", cluster_path, "--run-dir", run_directory]
    assert run_cli_in_process("submit", "tiny", *options) == 0
    states = wait_for_final_states(run_directory)
    assert expected_state in states["train"]
    assert states["export"].startswith("ended: cancelled")
    assert get_stage_field(run_directory, "requeues")["train"] == expected_requeues


@pytest.mark.parametrize("run_name", ["100%j", "back\\slash %j"])
def test_log_path_is_not_expanded_by_slurm(run_name, data_directory, tmp_path):
    run_directory = tmp_path / run_name
    cluster_path = write_cluster_file(tmp_path, python="/bin/true")
    options = ["--data", data_directory, "--cluster", cluster_path, "--run-dir", run_directory]
    assert run_cli_in_process("submit", *options, "--stage", "train") == 0
    assert wait_for_final_states(run_directory)["train"] == "finished"
    assert "train: finished" in (run_directory / "jobs/train.log").read_text()


def test_sweep_runs_trials_as_slurm_jobs(data_directory, heldout_path, tmp_path):
    sweep_path = tmp_path / "grid.toml"
    sweep_path.write_text('recipe = "tiny"\nparameters.optimizer.lr = [1e-5, 5e-3]')
    path_options = ["--data", data_directory, "--heldout", heldout_path, "--out", tmp_path / "out"]
    cluster_options = ["--cluster", write_cluster_file(tmp_path), "--workers", 2]
    result = run_cli("sweep", "run", sweep_path, "train_iters=3", *path_options, *cluster_options, "--json")
    ranked_parameters = [point["parameters"] for point in json.loads(result.stdout)["points"]]
    assert ranked_parameters == [{"optimizer.lr": 5e-3}, {"optimizer.lr": 1e-5}]
    assert (tmp_path / "out/trials/0001/jobs/train.id").exists()
