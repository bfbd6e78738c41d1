import pytest
from hypothesis import given
from hypothesis import strategies as st

from laoyao.data.tokenizer import Tokenizer
from laoyao.serve.detokenizer import Detokenizer


@pytest.fixture(scope="module")
def tokenizer(input_directory):
    return Tokenizer(input_directory / "tokenizer").hf_tokenizer


@given(
    text=st.text("鼎鑫天地😀ab \n", min_size=1),
    stop_strings=st.lists(st.text("ab鑫\n", min_size=1, max_size=3), max_size=2),
)
def test_emitted_text_has_no_partial_character_or_stop_string(tokenizer, text, stop_strings):
    token_ids = tokenizer.encode(text).ids
    detokenizer = Detokenizer(tokenizer, stop_strings)
    emitted_text = ""
    for index, token_id in enumerate(token_ids):
        new_text, found_stop_string = detokenizer.add_token(token_id, is_last=index == len(token_ids) - 1)
        emitted_text += new_text
        if found_stop_string:
            break

    assert text.startswith(emitted_text)
    assert not any(stop_string in emitted_text for stop_string in stop_strings)
    if found_stop_string:
        assert text.removeprefix(emitted_text).startswith(tuple(stop_strings))
    else:
        assert emitted_text == text
