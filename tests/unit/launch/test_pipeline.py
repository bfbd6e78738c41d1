"""What `laoyao submit` validates before it writes anything."""

import pytest
from helpers.support import run_cli_error

from laoyao.config.cluster import load_cluster


@pytest.mark.parametrize(
    ("toml_text", "expected_message"),
    [
        ('acount = "x"', "did you mean 'account'"),
        ('account = "x\\n#SBATCH --y"', "account = "),
        ('container = "pyxis"', "needs an image"),
        ("export.nodes = 2", "only train"),
        ("train.minutes = 5", "twice warning_seconds"),
        ('launcher = "Modal"\ntrain.minutes = 2000', "Modal allows 1440"),
    ],
)
def test_invalid_cluster_file_is_rejected(toml_text, expected_message, tmp_path):
    cluster_path = tmp_path / "cluster.toml"
    cluster_path.write_text(toml_text)
    assert expected_message in run_cli_error("submit", "--cluster", cluster_path, "--run-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["local", "modal", "slurm"])
def test_shipped_cluster_file_selects_its_launcher(name):
    assert load_cluster(name).launcher == name


@pytest.mark.parametrize(
    ("stage", "expected_message"),
    [("trian", "did you mean 'train'"), ("download", "needs --mix"), ("tokenize", "--corpus"), ("eval", "--heldout")],
)
def test_unavailable_stage_is_rejected(stage, expected_message, data_directory, tmp_path):
    options = ["--cluster", "local", "--data", data_directory, "--run-dir", tmp_path / "run", "--dry-run"]
    assert expected_message in run_cli_error("submit", "tiny", *options, "--stage", stage)
