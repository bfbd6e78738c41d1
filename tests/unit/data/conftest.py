"""Fixtures for the tests of tokenization."""

import pytest
from helpers.shard_data import run_tokenize
from helpers.support import ROOT


@pytest.fixture
def raw_directory(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def byte_tokenizer():
    """The directory of a tokenizer with one token for each byte."""
    return ROOT / "tests/stored/v1/data/tokenizer"


@pytest.fixture
def tokenize_raw(raw_directory, output_directory, byte_tokenizer):
    """A function that tokenizes `raw_directory`, or another input, with the given options."""

    def tokenize_input(input_path=raw_directory, data_directory=output_directory, **options):
        return run_tokenize(input_path, data_directory, byte_tokenizer, **options)

    return tokenize_input
