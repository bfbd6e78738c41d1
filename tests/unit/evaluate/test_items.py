import pytest

from laoyao.data.heldout import Item
from laoyao.data.tokenizer import Tokenizer
from laoyao.evaluate.items import encode_items
from laoyao.inference.tokenizer import PromptTokenizer


@pytest.fixture(scope="module")
def prompt_tokenizer(input_directory):
    return PromptTokenizer.from_tokenizer(Tokenizer(input_directory / "tokenizer"), context_length=192)


def encode_item(prompt_tokenizer, prompt, completion, max_length):
    (encoded_item,) = encode_items(prompt_tokenizer, [Item("1", "all", prompt, completion)], max_length)
    return encoded_item


@pytest.mark.parametrize(
    ("prompt", "completion", "expected_text"),
    [
        ("hello wor", "ld", "ld"),
        ("Answer: ", "A", " A"),
        ("答案：", "A", "A"),
        ("", "text", "text"),
        ("a\n", "b<|endoftext|>", "b<|endoftext|>"),
    ],
)
def test_scored_tokens_are_exactly_the_completion(prompt, completion, expected_text, prompt_tokenizer):
    encoded_item = encode_item(prompt_tokenizer, prompt, completion, max_length=100)
    (completion_ids,) = encoded_item.request.continuations
    assert prompt_tokenizer.tokenizer.decode(completion_ids, skip_special_tokens=True) == expected_text
    assert encoded_item.request.prompt
    assert encoded_item.completion_byte_count == len(expected_text.encode())
    assert not encoded_item.is_truncated


def test_long_prompt_is_truncated_to_fit_the_longest_choice(prompt_tokenizer):
    prompt = "word " * 50 + "\nA. x\nB. a much longer choice\nAnswer:"
    encoded_item = encode_item(prompt_tokenizer, prompt, " A. x", max_length=20)
    request = encoded_item.request
    assert encoded_item.is_truncated
    assert len(request.prompt) + max(map(len, request.continuations)) == 21  # the last token is not an input


def test_long_completion_is_truncated_after_the_prompt(prompt_tokenizer):
    completion = " word" * 50
    encoded_item = encode_item(prompt_tokenizer, "Say:", completion, max_length=20)
    assert encoded_item.is_truncated
    assert len(encoded_item.request.prompt) == 1
    assert len(encoded_item.request.continuations[0]) == 20
    assert encoded_item.completion_byte_count < len(completion)
