"""Fixtures and settings for all test tiers."""

import fcntl
import json
import os
import shutil
from unittest import mock

# Tests run on the CPU, with one thread per process because two pytest workers share two cores. This must be set before
# torch is imported. tests/gpu gets the original values from `host_environment`; they are saved in a variable because
# xdist's workers inherit the modified environment.
os.environ.setdefault(
    "LAOYAO_TEST_HOST_VARIABLES",
    json.dumps({name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")}),
)
os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import hypothesis
import pytest
from helpers.shard_data import TOKENIZE_ONLY, run_tokenize
from helpers.support import ROOT

from laoyao.data.heldout import ITEMS_FILE
from laoyao.demo.corpus import write_inputs

SLOW_TIERS = ("integration", "container", "gpu")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def restore_environment():
    """Megatron sets environment variables when it builds a model, and later tests' processes must not inherit them."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def host_environment():
    """The environment variables with the host's thread count and visible GPUs, for the subprocesses of tests/gpu."""
    environment = os.environ | json.loads(os.environ["LAOYAO_TEST_HOST_VARIABLES"])
    return {name: value for name, value in environment.items() if value is not None}


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function `(name, build)` that calls `build(directory)` once for all workers, and returns the directory."""
    shared_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared_directory = shared_directory.parent

    def get_or_build(name, build):
        directory = shared_directory / name
        done_marker = shared_directory / f"{name}.done"
        with (shared_directory / f"{name}.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not done_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                build(directory)
                done_marker.touch()
        return directory

    return get_or_build


@pytest.fixture(scope="session")
def input_directory(build_once):
    """The demo's inputs: `corpus/`, `tokenizer/` and `heldout/`."""
    return build_once("inputs", lambda directory: write_inputs(directory, items_per_category=6))


@pytest.fixture(scope="session")
def heldout_path(input_directory):
    """The JSONL file of held-out items."""
    return input_directory / "heldout" / ITEMS_FILE


@pytest.fixture(scope="session")
def data_directory(build_once, input_directory):
    """The demo's corpus as tokenized shards, with every document."""

    def write_shards(directory):
        run_tokenize(input_directory / "corpus", directory, input_directory / "tokenizer", **TOKENIZE_ONLY)

    return build_once("data", write_shards)


def pytest_collection_modifyitems(items):
    """Add the marker `slow` to every test in `SLOW_TIERS`."""
    for item in items:
        tier = item.path.relative_to(ROOT / "tests").parts[0]
        if tier in SLOW_TIERS:
            item.add_marker(pytest.mark.slow)
