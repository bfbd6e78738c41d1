"""Which submissions share a data directory."""

import pytest
from helpers.shard_data import write_texts
from helpers.support import ROOT, run_cli_in_process

from laoyao.data.heldout import DEFAULT_DIRECTORY, ITEMS_FILE
from laoyao.launch.submission import Submission
from laoyao.run.directory import RunDirectory


@pytest.fixture
def submit_run(tmp_path, monkeypatch):
    """A function that writes a run's job scripts, and returns its submission."""
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        write_texts(tmp_path / name / "1.jsonl", [name])

    def submit_options(run_name, *options):
        assert (
            run_cli_in_process("submit", "tiny", "--cluster", "local", "--run-dir", run_name, "--dry-run", *options)
            == 0
        )
        return Submission.read_from_run(RunDirectory(tmp_path / run_name))

    return submit_options


def test_only_equal_corpora_and_settings_share_a_data_directory(submit_run, heldout_path, tmp_path):
    variants = [
        ["--corpus", "a"],
        ["--corpus", "b"],
        ["--corpus", "a", "--heldout", heldout_path],
        ["--corpus", "a", "--text-column", "body"],
        ["--corpus", "a", "--tokenizer", "owner/model"],
        ["--corpus", "a", "--mix", "laoyao-200b"],
        [],
    ]
    directories = [submit_run(f"run{index}", *options).data_directory for index, options in enumerate(variants)]
    assert len(set(directories)) == len(variants)
    assert submit_run("same", "--corpus", "a", "seed=2", "--allow-removals").data_directory == directories[0]
    assert "--allow-removals" in next(tmp_path.glob("same/jobs/tokenize.s*")).read_text()


def test_mixes_with_other_sources_download_to_other_directories(submit_run, tmp_path):
    (tmp_path / "small.toml").write_text('extends = "laoyao-200b"\ntotal_tokens = 1000')
    (tmp_path / "other.toml").write_text('[categories.web]\nshare = 1\nsources = [{repo = "a/b"}]')
    default, small, other = (
        submit_run(f"run-{mix}", "--mix", mix) for mix in ("laoyao-200b", "small.toml", "other.toml")
    )
    assert default.corpus_path == small.corpus_path != other.corpus_path
    assert default.data_directory != small.data_directory


def test_default_heldout_set_is_decided_at_the_first_submission(submit_run, tmp_path):
    without_set = submit_run("first", "--corpus", "a")
    write_texts(DEFAULT_DIRECTORY / ITEMS_FILE, ["an item"])
    assert submit_run("first").data_directory == without_set.data_directory
    assert submit_run("second", "--corpus", "a").data_directory != without_set.data_directory
    assert "--no-heldout" in next(tmp_path.glob("first/jobs/tokenize.s*")).read_text()
    assert ITEMS_FILE in next(tmp_path.glob("second/jobs/tokenize.s*")).read_text()


def test_run_with_a_checkpoint_extends_the_directory_that_it_trained_on(submit_run, tmp_path):
    original_directory = submit_run("run", "--corpus", "a").data_directory
    run = RunDirectory(tmp_path / "run")
    run.write_record(
        RunDirectory(ROOT / "tests/stored/v1/run").read_record().model_copy(update={"data": original_directory})
    )
    run.saved_marker.touch()
    for options in (["--corpus", "b"], ["--text-column", "body"]):
        submission = submit_run("run", *options)
        assert submission.storage.extends == original_directory != submission.data_directory


def test_explicit_data_directory_is_exclusive(submit_run):
    assert submit_run("run", "--corpus", "a", "--data", "shards").storage.is_exclusive
