import numpy as np

from laoyao.data.heldout import ITEMS_FILE, TEXT_FILE
from laoyao.data.manifest import read_manifest
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.validation_set import pack_heldout_set, read_packed_set


def test_packing_gives_the_same_rows_for_both_heldout_files(input_directory):
    tokenizer = Tokenizer(input_directory / "tokenizer")
    expected = pack_heldout_set(input_directory / "heldout" / ITEMS_FILE, tokenizer, 64)
    actual = pack_heldout_set(input_directory / "heldout" / TEXT_FILE, tokenizer, 64)
    for key in expected:
        assert np.array_equal(actual[key], expected[key])


def test_packing_an_indexed_shard_includes_each_token_once(input_directory, data_directory):
    tokenizer = Tokenizer(input_directory / "tokenizer")
    shard = read_manifest(data_directory).shards[-1].files
    input_ids = pack_heldout_set(shard.prefix, tokenizer, 64)["tokens"][:, :-1]
    assert np.count_nonzero(input_ids != tokenizer.eos_token_id) == shard.token_count - shard.document_count


def test_packed_set_ignores_the_extra_array_of_an_older_numpy(tmp_path):
    np.savez(tmp_path / "set.npz", tokens=[[1]], categories=[[0]], names=["all"], other_argument=False)
    assert list(read_packed_set(tmp_path / "set.npz")) == ["tokens", "categories", "names"]
