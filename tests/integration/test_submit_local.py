"""`laoyao submit` in the foreground, and the job scripts that it generates."""

import json
import os
import shlex
import signal
import sys

import pytest
from helpers.cluster_files import INJECTED_FILE, METACHARACTER_NAME, write_cluster_file, write_python_stub
from helpers.support import (
    read_losses,
    run_cli_error,
    run_cli_in_process,
    run_cli_json,
    run_process,
    start_cli,
    wait_for_process,
    wait_until,
)

from laoyao.config import load_mix, load_recipe
from laoyao.launch.submission import Submission
from laoyao.run.directory import RunDirectory
from laoyao.run.exit_codes import EXIT_UNFINISHED


def test_foreground_job_saves_and_exits_on_a_signal(data_directory, tmp_path, capsys):
    run_directory = tmp_path / METACHARACTER_NAME
    cluster_path = write_cluster_file(tmp_path, launcher="local")
    overrides = ["train_iters=5000", "save_interval=6", "eval_interval=6", "micro_batch_size=2", "precision=bf16"]
    options = ["--data", data_directory, "--cluster", cluster_path, "--stage", "train", "--run-dir", run_directory]
    process = start_cli("submit", "tiny", *overrides, *options)
    wait_until(lambda: read_losses(run_directory), process)
    assert run_cli_json(capsys, "status", run_directory)["stages"]["train"]["state"].startswith("running on")
    assert "is being submitted" in run_cli_error("submit", "--run-dir", run_directory)

    process.send_signal(signal.SIGINT)
    assert "Saved at step" in wait_for_process(process, EXIT_UNFINISHED).stderr
    status = run_cli_json(capsys, "status", run_directory)
    assert status["unsaved_steps"] == 0
    assert status["stages"]["export"]["state"] == "not started"


def test_resubmission_runs_only_outdated_stages(tmp_path):
    run_directory = tmp_path / "run"
    command_log = tmp_path / "commands"
    python_stub = write_python_stub(tmp_path, f'echo "$4" >>{command_log}')  # python -P -m laoyao <command>
    cluster_path = write_cluster_file(tmp_path, launcher="local", python=python_stub)

    assert run_cli_in_process("submit", "tiny", "--cluster", cluster_path, "--run-dir", run_directory, "--dry-run") == 0
    submission = Submission.read_from_run(RunDirectory(run_directory))
    manifest_path = submission.data_directory / "manifest.json"
    for stage_output in (submission.corpus_path / "file", manifest_path, run_directory / "export/file"):
        stage_output.parent.mkdir(parents=True)
        stage_output.touch()

    def submit_and_list_commands(*arguments):
        command_log.write_text("")
        assert run_cli_in_process("submit", *arguments, "--run-dir", run_directory) == 0
        return command_log.read_text().split()

    first_commands = submit_and_list_commands("tiny", "optimizer.lr=1e-3", "--cluster", cluster_path)
    assert first_commands == ["download", "tokenize", "train", "export"]
    assert submit_and_list_commands() == []
    assert submit_and_list_commands("tiny") == []
    assert submit_and_list_commands("train_iters=200") == ["train", "export"]
    assert submit_and_list_commands("--stage", "Export") == ["export"]
    manifest_path.unlink()
    assert submit_and_list_commands() == ["tokenize"]

    frozen_recipe = load_recipe(str(run_directory / "jobs/recipe.toml"))
    assert frozen_recipe == load_recipe("tiny", ["optimizer.lr=1e-3", "train_iters=200"])
    assert load_mix(str(run_directory / "jobs/mix.toml")) == load_mix()


@pytest.mark.parametrize("container", ["none", "pyxis", "apptainer"])
def test_job_scripts_quote_user_input(container, heldout_path, tmp_path):
    """The container runtimes are not installed, so a stub replaces srun and records its arguments."""
    run_directory = tmp_path / f"{METACHARACTER_NAME}\nsecond line"
    arguments_path = tmp_path / "arguments.json"
    recorder_code = f"import json, sys; json.dump(sys.argv[1:], open({str(arguments_path)!r}, 'w'))"
    recorder_stub = write_python_stub(tmp_path, f'exec {sys.executable} -c {shlex.quote(recorder_code)} "$@"')
    (tmp_path / "srun").symlink_to(recorder_stub)
    (tmp_path / "scontrol").symlink_to("/bin/true")
    cluster_path = write_cluster_file(
        tmp_path, "train.nodes = 2", container=container, image="my image.sif", mounts=["/more"]
    )
    options = ["--cluster", cluster_path, "--heldout", heldout_path, "--text-column", METACHARACTER_NAME]
    assert run_cli_in_process("submit", "tiny", *options, "--run-dir", run_directory, "--dry-run") == 0
    script_paths = sorted((run_directory / "jobs").glob("*.sbatch"))
    assert len(script_paths) == 5
    run_process(f"{sys.prefix}/bin/shellcheck", "--severity=warning", *script_paths)

    def record_srun_arguments(stage):
        environment = {"SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        run_process("bash", run_directory / f"jobs/{stage}.sbatch", env=environment, cwd=tmp_path)
        return json.loads(arguments_path.read_text())

    tokenize_arguments = record_srun_arguments("tokenize")
    assert tokenize_arguments[tokenize_arguments.index("--text-column") + 1] == METACHARACTER_NAME
    train_arguments = record_srun_arguments("train")
    assert train_arguments[train_arguments.index("--run-dir") + 1] == str(run_directory)
    run_mount = f"{run_directory}:{run_directory}"
    has_mounts = any("/more:/more" in argument and run_mount in argument for argument in train_arguments)
    assert has_mounts == (container != "none")
    assert "#SBATCH --nodes=2\n" in (run_directory / "jobs/train.sbatch").read_text()
    assert not list(tmp_path.rglob(INJECTED_FILE))
