"""Reduce text to its letters and digits, and hash its n-grams, so that two layouts of one text compare equal.

The normalized form has one byte for each letter of an alphabet, and two for each Chinese, Japanese or Korean
character. An n-gram therefore identifies about as much text in either script.
"""

import html
import re
import unicodedata
from functools import cache

import numpy as np

NGRAM_BYTES = 16
WORD_BYTES = 8
FIRST_CJK_CODE_POINT = 0x2E80
FIRST_RARE_CODE_POINT = 0x20000  # from here on, Unicode has only ideographs that need no normalization
CODE_POINT_COUNT = 0x110000
HASH_MULTIPLIERS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F))

_TAG_PATTERN = re.compile(r"</?[A-Za-z][A-Za-z0-9]{0,15}(?: [A-Za-z-]{1,30}=[^<>\n]{1,300})? ?/?>")
_ENTITY_PATTERN = re.compile(r"&#?\w{1,8};")
_ESCAPE_PATTERN = re.compile(r"\\(?:[nrt]|u[0-9a-fA-F]{4})")  # in text that was serialized as JSON
_ASCII_LOWERCASE_TABLE = bytes(range(256)).lower()
_ASCII_NON_ALPHANUMERIC = bytes(code for code in range(128) if not chr(code).isalnum())


def normalize_text(text: str) -> bytes:
    """Return `text` without markup, white space, punctuation, accents or differences in case and width."""
    text = _strip_markup(text)
    if text.isascii():
        encoded = text.encode()
    else:
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        encoded = _build_symbol_table().take(code_points).tobytes()
    return encoded.translate(_ASCII_LOWERCASE_TABLE, _ASCII_NON_ALPHANUMERIC)


def _strip_markup(text: str) -> str:
    """A test for one character is much faster than a regular expression, so each pattern runs only if it can match."""
    if "\\" in text:
        text = _ESCAPE_PATTERN.sub(_decode_escape, text)
    if "&" in text:
        text = _ENTITY_PATTERN.sub(lambda match: html.unescape(match[0]), text)
    if "<" in text:
        text = _TAG_PATTERN.sub("", text)
    return text


def _decode_escape(match: re.Match[str]) -> str:
    hex_digits = match[0][2:]
    return chr(int(hex_digits, 16)) if hex_digits else ""


@cache
def _build_symbol_table() -> np.ndarray:
    """Return the two normalized bytes of each code point, as uint16. `normalize_text` deletes the zero bytes."""
    code_points = np.arange(CODE_POINT_COUNT)
    table = (0x8080 | (code_points & 0x7F) | (code_points << 1 & 0x7F00)).astype("<u2")
    cjk_symbols = table.copy()
    for code_point in range(FIRST_RARE_CODE_POINT):
        letters = _fold_character(chr(code_point))
        if letters.isascii():
            table[code_point] = int.from_bytes(letters.encode()[:2], "little")
        elif ord(letters[0]) < FIRST_CJK_CODE_POINT:
            table[code_point] = 0x80 | ord(letters[0]) & 0x7F
        else:
            table[code_point] = cjk_symbols[ord(letters[0])]
    return table


def _fold_character(character: str) -> str:
    """Return the lowercase letters and digits that `character` represents, without accents."""
    folded = unicodedata.normalize("NFKC", character).casefold()
    if folded and ord(folded[0]) < FIRST_CJK_CODE_POINT:  # decomposing a Korean syllable would lose its identity
        folded = unicodedata.normalize("NFKD", folded)
    return "".join(filter(str.isalnum, folded))


def hash_ngrams(normalized: bytes, stride: int = 1) -> np.ndarray:
    """Return a uint64 hash of the n-gram at every `stride`-th offset of `normalized`."""
    ngram_count = (len(normalized) - NGRAM_BYTES) // stride + 1
    if ngram_count <= 0:
        return np.empty(0, np.uint64)
    first_words = np.ndarray((ngram_count,), "<u8", normalized, 0, (stride,))
    second_words = np.ndarray((ngram_count,), "<u8", normalized, WORD_BYTES, (stride,))
    hashes = first_words * HASH_MULTIPLIERS[0]
    hashes ^= hashes >> np.uint64(32)
    hashes += second_words
    hashes *= HASH_MULTIPLIERS[1]
    return hashes
