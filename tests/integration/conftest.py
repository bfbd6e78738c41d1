"""Runs that are trained once, in real processes, for all integration tests."""

import shutil

import pytest
from helpers.support import run_cli

# Small enough to be quick where bf16 is emulated; two micro-batches for each of two ranks.
UNINTERRUPTED_OVERRIDES = [
    "tiny",
    "train_iters=12",
    "save_interval=6",
    "eval_interval=6",
    "micro_batch_size=2",
    "precision=bf16",
]


@pytest.fixture(scope="session")
def uninterrupted_arguments(data_directory, heldout_path):
    """The command line of `uninterrupted_run`, without `--run-dir`."""
    return ["train", *UNINTERRUPTED_OVERRIDES, "--data", data_directory, "--heldout", heldout_path, "--nproc", 2]


@pytest.fixture(scope="session")
def uninterrupted_run(build_once, uninterrupted_arguments):
    """A finished run of 12 steps on 2 ranks, with checkpoints at 6 and 12."""
    return build_once("uninterrupted", lambda directory: run_cli(*uninterrupted_arguments, "--run-dir", directory))


@pytest.fixture
def run_directory_copy(uninterrupted_run, tmp_path):
    """A copy of `uninterrupted_run` that the test can modify."""
    return shutil.copytree(uninterrupted_run, tmp_path / "run_copy")


@pytest.fixture(scope="session")
def trained_run(build_once, data_directory):
    """A run of 60 steps, which is enough for greedy decoding to give non-degenerate text."""
    overrides = [
        "train_iters=60",
        "save_interval=60",
        "model.rope_base=500000",
        "model.norm_eps=1e-3",
        "seq_length=192",
    ]
    return build_once(
        "trained",
        lambda directory: run_cli("train", "tiny", *overrides, "--data", data_directory, "--run-dir", directory),
    )


@pytest.fixture(scope="session")
def export_directory(build_once, trained_run):
    """The Hugging Face export of `trained_run`."""
    return build_once(
        "exported", lambda directory: run_cli("export", "--checkpoint-dir", trained_run, "--output-dir", directory)
    )
