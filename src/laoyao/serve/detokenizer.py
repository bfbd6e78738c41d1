"""Incremental decoding of generated tokens, with stop strings."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    """Emits only complete characters, and buffers text that may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._decode_stream = DecodeStream(skip_special_tokens=True)
        self._token_ids: list[int] = []
        self._text = ""
        self._emitted_length = 0  # characters of `_text`

    def add_token(self, token_id: int, *, is_last: bool) -> tuple[str, bool]:
        """Return the text to emit, and whether a stop string has occurred. `is_last` flushes the buffered text."""
        self._token_ids.append(token_id)
        if is_last:
            self._text = self._tokenizer.decode(self._token_ids)
        else:
            self._text += self._decode_stream.step(self._tokenizer, token_id) or ""

        stop_index = self._find_stop_string()
        if stop_index is not None:
            end_index = stop_index
        elif is_last:
            end_index = len(self._text)
        else:
            end_index = self._find_partial_stop_string()
        new_text = self._text[self._emitted_length : end_index]
        self._emitted_length = end_index
        return new_text, stop_index is not None

    def _find_stop_string(self) -> int | None:
        """Return the index of the first stop string in the buffered text."""
        indices = [self._text.find(stop_string, self._emitted_length) for stop_string in self._stop_strings]
        return min((index for index in indices if index >= 0), default=None)

    def _find_partial_stop_string(self) -> int:
        """Return the index of the longest buffered suffix that begins a stop string, or else the text's length."""
        for index in range(self._emitted_length, len(self._text)):
            suffix = self._text[index:]
            if any(stop_string.startswith(suffix) for stop_string in self._stop_strings):
                return index
        return len(self._text)
