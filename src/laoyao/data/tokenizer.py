"""Locate, copy and export a tokenizer's files, and encode text with Hugging Face tokenizers or fastokens."""

import hashlib
import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tokenizers

from laoyao.errors import UserError, require_path
from laoyao.utils.files import copy_file, read_json
from laoyao.utils.ownership import replace_files, validate_replacement

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
CHAT_TEMPLATE_FILE = "chat_template.jinja"
OPTIONAL_FILES = (CONFIG_FILE, SPECIAL_TOKENS_FILE, CHAT_TEMPLATE_FILE)
FALLBACK_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")  # tried if the config has no eos_token
UNASSIGNED_CHARACTER = "\U000dfffd"

Engine = Literal["fastokens", "tokenizers"]
# Maps texts to their concatenated token ids [token_count] and their lengths in tokens [text_count].
Encoder = Callable[[list[str]], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Tokenizer:
    """A directory with a tokenizer.json. Its files are loaded lazily."""

    directory: Path

    @staticmethod
    def from_name(name: str | Path) -> "Tokenizer":
        """Resolve a directory, the path of a tokenizer.json, or the id of a model on the Hugging Face Hub."""
        path = Path(name).expanduser()
        may_be_repo_id = not path.is_absolute() and len(path.parts) <= 2 and not str(name).startswith(".")
        if may_be_repo_id and not path.exists():
            path = _download_tokenizer(str(name))
        require_path(path, "the tokenizer")
        directory = path.parent if path.name == TOKENIZER_FILE else path
        if not Tokenizer.exists_in(directory):
            raise UserError(f"the tokenizer '{name}' is not a directory with a {TOKENIZER_FILE}")
        return Tokenizer(directory)

    @staticmethod
    def exists_in(directory: Path) -> bool:
        """Return whether `directory` has a tokenizer.json."""
        return (directory / TOKENIZER_FILE).is_file()

    @staticmethod
    def from_checkpoint(checkpoint_directory: Path) -> "Tokenizer | None":
        """Return the tokenizer that is saved in a checkpoint or in its run directory, if there is one."""
        for directory in (checkpoint_directory, *checkpoint_directory.parents[:2]):
            if Tokenizer.exists_in(directory / "tokenizer"):
                return Tokenizer(directory / "tokenizer")
        return None

    def has_same_vocabulary(self, other: "Tokenizer") -> bool:
        """Return whether both map the same tokens to the same ids. Saving a tokenizer again may change its bytes."""
        return self.sha256 == other.sha256 or self.hf_tokenizer.get_vocab() == other.hf_tokenizer.get_vocab()

    def read_files(self) -> dict[str, bytes | None]:
        """Return the contents of each tokenizer file by name, with None for an optional file that is absent."""
        paths = [self.directory / file_name for file_name in (TOKENIZER_FILE, *OPTIONAL_FILES)]
        return {path.name: path.read_bytes() if path.exists() else None for path in paths}

    def validate_copy_target(self, directory: Path) -> None:
        """Raise `UserError` if `copy_to` would replace or delete a file that belongs to the user."""
        validate_replacement(directory, self.read_files())

    def copy_to(self, directory: Path) -> "Tokenizer":
        """Replace the tokenizer files in `directory` with this tokenizer's, and return the copy."""
        if directory.resolve() != self.directory.resolve():
            replace_files(directory, self.read_files())
        return Tokenizer(directory)

    @cached_property
    def sha256(self) -> str:
        """The hash of tokenizer.json."""
        return hashlib.sha256((self.directory / TOKENIZER_FILE).read_bytes()).hexdigest()

    @cached_property
    def hf_tokenizer(self) -> tokenizers.Tokenizer:
        """The Hugging Face tokenizer. It neither truncates nor pads, and encodes special tokens in a text as text."""
        path = self.directory / TOKENIZER_FILE
        try:
            hf_tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises no more specific type
            raise UserError(f"{path} is not a valid tokenizer file: {error}") from None
        hf_tokenizer.no_truncation()
        hf_tokenizer.no_padding()
        hf_tokenizer.encode_special_tokens = True
        return hf_tokenizer

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of special_tokens_map.json, overridden by those of tokenizer_config.json."""
        config = {}
        for file_name in (SPECIAL_TOKENS_FILE, CONFIG_FILE):
            if (self.directory / file_name).exists():
                config.update(read_json(self.directory / file_name))
        return config

    @cached_property
    def vocab_size(self) -> int:
        """The largest token id plus one, which exceeds the number of tokens if the ids have gaps."""
        token_count = self.hf_tokenizer.get_vocab_size()
        id_to_token = self.hf_tokenizer.id_to_token
        if id_to_token(token_count - 1) is not None and id_to_token(token_count) is None:
            return token_count  # the ids are contiguous, so the full vocabulary need not be copied
        return max(self.hf_tokenizer.get_vocab().values()) + 1

    @cached_property
    def eos_token_id(self) -> int:
        """The id of the token that ends each document."""
        eos_token = self.config.get("eos_token")
        if not eos_token:
            candidates = list(FALLBACK_EOS_TOKENS)
        elif isinstance(eos_token, dict):  # a serialized AddedToken
            candidates = [eos_token["content"]]
        else:
            candidates = [eos_token]
        for candidate in candidates:
            token_id = self.hf_tokenizer.token_to_id(candidate)
            if token_id is not None:
                return token_id
        raise UserError(
            f"the tokenizer in {self.directory} has no EOS token (tried {', '.join(candidates)}); "
            f"set eos_token in its {CONFIG_FILE}"
        )

    def create_encoder(self, engine: Engine) -> Encoder:
        """Return a function that encodes a batch of texts with `engine`, and adds no special tokens."""
        if engine == "tokenizers":
            return self._encode_with_hf_tokenizer
        return _load_fastokens_encoder(self.directory, self.sha256)

    def _encode_with_hf_tokenizer(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        encodings = self.hf_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        id_lists = [self._spell_special_tokens(encoding.ids) for encoding in encodings]
        token_ids = np.fromiter(itertools.chain.from_iterable(id_lists), "<u4")
        lengths = np.array([len(ids) for ids in id_lists], "<i8")
        return token_ids, lengths

    def _spell_special_tokens(self, token_ids: list[int]) -> list[int]:
        """A model such as Unigram has the special tokens in its own vocabulary, and matches them in any text."""
        spellings = self._special_token_spellings
        if spellings.keys().isdisjoint(token_ids):
            return token_ids
        return [spelled_id for token_id in token_ids for spelled_id in spellings.get(token_id, [token_id])]

    @cached_property
    def _special_token_spellings(self) -> dict[int, list[int]]:
        """The ids of each special token's characters. The unknown token is omitted, because it stands for text."""
        model = self.hf_tokenizer.model
        added_tokens = self.hf_tokenizer.get_added_tokens_decoder()
        contents = {token_id: token.content for token_id, token in added_tokens.items() if token.special}
        with suppress(UserError):  # a tokenizer may have no EOS token
            contents[self.eos_token_id] = self.hf_tokenizer.id_to_token(self.eos_token_id) or ""
        unknown_ids = self.hf_tokenizer.encode(UNASSIGNED_CHARACTER, add_special_tokens=False).ids
        return {
            token_id: [token.id for character in content for token in model.tokenize(character)]
            for token_id, content in contents.items()
            if token_id not in unknown_ids and model.id_to_token(token_id) is not None
        }

    def save_for_model(self, directory: Path, max_length: int) -> None:
        """Write files with which transformers encodes as training did: with no truncation and no BOS token."""
        exported_tokenizer = tokenizers.Tokenizer.from_str(self.hf_tokenizer.to_str())
        exported_tokenizer.post_processor = None
        exported_tokenizer.save(str(directory / TOKENIZER_FILE), pretty=False)
        eos_token = self.hf_tokenizer.id_to_token(self.eos_token_id)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # a model-specific class would rebuild the pre-tokenizer
            "eos_token": eos_token,
            "pad_token": eos_token,
            "padding_side": "left",
            "model_max_length": max_length,
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        for key in ("chat_template", "bos_token"):
            if self.config.get(key):
                config[key] = self.config[key]
        (directory / CONFIG_FILE).write_text(json.dumps(config, indent=2))
        if (self.directory / CHAT_TEMPLATE_FILE).exists():
            copy_file(self.directory / CHAT_TEMPLATE_FILE, directory / CHAT_TEMPLATE_FILE)


@lru_cache(maxsize=1)
def _load_fastokens_encoder(directory: Path, _sha256: str) -> Encoder:
    """The hash is only a cache key, for when the tokenizer changes within one process."""
    import fastokens

    tokenizer = fastokens.Tokenizer.from_file(str(directory / TOKENIZER_FILE))
    tokenizer.no_truncation()

    def encode_texts(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        token_ids, offsets = tokenizer.encode_batch_flat(texts, split_special_tokens=True)
        return np.frombuffer(token_ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    return encode_texts


def _download_tokenizer(repo_id: str) -> Path:
    """Download a model's tokenizer files into the Hugging Face cache, and return their directory."""
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        directory = Path(huggingface_hub.hf_hub_download(repo_id, TOKENIZER_FILE)).parent
    except Exception as download_error:  # the client and its HTTP library have no common base class
        try:
            require_path(Path(repo_id), "the directory")  # the name may be a mistyped path, which this error corrects
        except UserError as path_error:
            raise UserError(
                f"the tokenizer '{repo_id}' could not be downloaded from the Hub "
                f"({type(download_error).__name__}), and {path_error}"
            ) from None
        raise
    for file_name in OPTIONAL_FILES:
        try:
            huggingface_hub.hf_hub_download(repo_id, file_name)
        except EntryNotFoundError:
            continue
    return directory
