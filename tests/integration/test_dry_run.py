"""`laoyao train --dry-run` on laoyao's runs. test_bridge_import.py covers plain Bridge runs."""

from helpers.run_files import get_modification_times
from helpers.support import read_metrics, run_cli_in_process, run_cli_json


def test_dry_run_of_a_resume_shows_each_category_and_writes_nothing(run_directory_copy, capsys):
    times_before = get_modification_times(run_directory_copy)
    arguments = ["train", "--run-dir", run_directory_copy, "train_iters=20", "--dry-run"]
    assert run_cli_in_process(*arguments) == 0
    assert "The run would resume" in capsys.readouterr().out

    categories = run_cli_json(capsys, *arguments)["data"]["categories"]
    consumed_tokens = {name: category["consumed"] for name, category in categories.items()}
    assert consumed_tokens == read_metrics(run_directory_copy)[-1]["category_tokens"]
    assert get_modification_times(run_directory_copy) == times_before


def test_dry_run_of_a_new_run_creates_no_directory(data_directory, tmp_path):
    run_directory = tmp_path / "new"
    assert run_cli_in_process("train", "tiny", "--data", data_directory, "--run-dir", run_directory, "--dry-run") == 0
    assert not run_directory.exists()
