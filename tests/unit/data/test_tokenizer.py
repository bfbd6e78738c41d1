import numpy as np
import pytest
import tokenizers
from helpers.shard_data import EOS_TOKEN
from hypothesis import given
from hypothesis import strategies as st

from laoyao.data import tokenizer_check
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.tokenizer_check import select_engine

TEXTS = st.lists(st.text() | st.sampled_from([EOS_TOKEN, "[MASK]", " \n", "中文"])).map("".join)


@pytest.fixture(scope="module")
def tokenizer(input_directory):
    return Tokenizer(input_directory / "tokenizer")


def test_select_engine_prefers_fastokens_for_byte_level_bpe(tokenizer):
    assert select_engine(tokenizer) == "fastokens"


@given(st.lists(TEXTS, min_size=1, max_size=4))
def test_fastokens_matches_hugging_face(tokenizer, texts):
    expected_ids, expected_lengths = tokenizer.create_encoder("tokenizers")(texts)
    actual_ids, actual_lengths = tokenizer.create_encoder("fastokens")(texts)
    assert np.array_equal(actual_ids, expected_ids)
    assert np.array_equal(actual_lengths, expected_lengths)


def test_special_token_in_a_unigram_vocabulary_is_encoded_as_text(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((character, -5.0) for character in "</s>a")]
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    unigram.add_special_tokens(["<unk>", "</s>"])
    unigram.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    token_ids, _ = tokenizer.create_encoder(select_engine(tokenizer))(["a</s>?"])
    assert token_ids.tolist() == [6, 2, 3, 4, 5, 0]


def test_check_is_cached_until_a_file_changes(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("LAOYAO_CACHE_DIR", str(tmp_path / "cache"))
    copy = tokenizer.copy_to(tmp_path / "copy")
    expected = tokenizer_check.check_tokenizer(copy)
    monkeypatch.setattr(tokenizer_check, "select_engine", lambda _: "checked again")
    assert tokenizer_check.check_tokenizer(Tokenizer(copy.directory)) == expected
    (copy.directory / "tokenizer_config.json").write_text('{"eos_token": "a"}')
    assert tokenizer_check.check_tokenizer(Tokenizer(copy.directory)).engine == "checked again"
