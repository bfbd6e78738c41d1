"""Encoding prompts for inference in the way that training encoded documents."""

import tempfile
from functools import cached_property
from pathlib import Path
from threading import Lock

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from laoyao.data.tokenizer import Tokenizer


class PromptTokenizer:
    """A thread-safe wrapper of a transformers tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._lock = Lock()  # each call sets `split_special_tokens` on the shared backend

    @staticmethod
    def from_tokenizer(tokenizer: Tokenizer, context_length: int) -> "PromptTokenizer":
        """Load a training tokenizer with the configuration that an export gives it."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            tokenizer.save_for_model(Path(temporary_directory), context_length)
            return PromptTokenizer(PreTrainedTokenizerFast.from_pretrained(temporary_directory))

    @cached_property
    def _prefix_ids(self) -> list[int]:
        """The BOS token if the tokenizer prepends one, and otherwise an empty list."""
        with self._lock:
            first_ids = self.tokenizer("x").input_ids[:1]
        return first_ids if first_ids == [self.tokenizer.bos_token_id] else []

    def encode_texts(self, texts: list[str], *, parse_special_tokens: bool = False) -> list[list[int]]:
        """Encode each text without adding special tokens.

        A string such as "<|endoftext|>" is encoded as ordinary text, unless `parse_special_tokens` is set, which the
        output of a chat template requires.
        """
        with self._lock:
            encoding = self.tokenizer(
                texts, add_special_tokens=False, split_special_tokens=not parse_special_tokens, verbose=False
            )
        return encoding.input_ids

    def encode_prompts(self, prompts: list[str]) -> list[list[int]]:
        """Encode each prompt, after the BOS token if the tokenizer uses one.

        Without a BOS token, an empty prompt becomes the EOS token, which precedes a document in training.
        """
        encoded_prompts = [self._prefix_ids + token_ids for token_ids in self.encode_texts(prompts)]
        return [token_ids or [self.tokenizer.eos_token_id] for token_ids in encoded_prompts]
