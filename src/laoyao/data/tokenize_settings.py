"""Combine the options of one `laoyao tokenize` call with the settings that its data directory has stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from laoyao import DEFAULT_TOKENIZER
from laoyao.config import Mix
from laoyao.data.corpus import read_downloaded_mix
from laoyao.data.data_record import DataSettings, HeldoutSetting
from laoyao.data.decontamination import Method
from laoyao.data.heldout import Item, compute_heldout_hash, find_default_heldout, read_items
from laoyao.data.shard_metadata import StoredSettings
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.tokenizer_check import TokenizerCheck
from laoyao.errors import UserError
from laoyao.utils.logging import logger

MissingPolicy = Literal["keep", "unlist"]


@dataclass(frozen=True)
class TokenizeOptions:
    """The flags of `laoyao tokenize`. A setting that is None keeps the directory's value, or else has its default."""

    tokenizer: str | None = None
    mix: Mix | None = None
    text_column: str | None = None
    heldout: Path | Literal[False] | None = None
    decontamination: Method | None = None
    allow_removals: bool | None = None
    deduplicate: bool | None = None
    validation_split: bool | None = None
    max_seq_len: int | None = None
    """0 removes the limit."""
    missing: MissingPolicy | None = None
    min_files: int = 0
    workers: int | None = None
    part: str | None = None
    exclusive: bool = False
    extend_from: Path | None = None


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings of a call, with the files that they refer to."""

    settings: DataSettings
    tokenizer: Tokenizer
    heldout_items: list[Item] | None
    """None unless this call names a held-out set or finds the default one."""


def resolve_settings(
    options: TokenizeOptions,
    inputs: Sequence[Path],
    data_directory: Path,
    stored: DataSettings | None,
    stored_tokenizer_sha256: str | None,
) -> ResolvedSettings:
    """Apply `options` to the `stored` settings, which are None for a new directory."""
    settings = stored or DataSettings()
    tokenizer_name, tokenizer = _resolve_tokenizer(options, data_directory, settings, stored_tokenizer_sha256)
    heldout, heldout_items = _resolve_heldout(options, stored)
    mix, mix_from_download = _resolve_mix(options.mix, read_downloaded_mix(inputs), settings)
    switches = {
        "allow_removals": options.allow_removals,
        "deduplicate": options.deduplicate,
        "validation_split": options.validation_split,
    }
    updates: dict[str, object] = {name: value for name, value in switches.items() if value is not None}
    if options.max_seq_len is not None:
        updates["max_seq_len"] = options.max_seq_len or None
    updates |= {"tokenizer": tokenizer_name, "mix": mix, "mix_from_download": mix_from_download, "heldout": heldout}
    return ResolvedSettings(settings.model_copy(update=updates), tokenizer, heldout_items)


def _resolve_tokenizer(
    options: TokenizeOptions, data_directory: Path, settings: DataSettings, stored_sha256: str | None
) -> tuple[str | None, Tokenizer]:
    copy = Tokenizer(data_directory / "tokenizer")
    if options.tokenizer is None and stored_sha256 is not None:
        if not Tokenizer.exists_in(copy.directory) or copy.sha256 != stored_sha256:
            raise UserError(f"{copy.directory} is missing, or is not the tokenizer of the shards; pass --tokenizer")
        return settings.tokenizer, copy
    name = options.tokenizer or settings.tokenizer or DEFAULT_TOKENIZER
    tokenizer = Tokenizer.from_name(name)
    if tokenizer.sha256 == stored_sha256 and settings.tokenizer:
        return settings.tokenizer, tokenizer
    local_path = Path(name).expanduser()
    return str(local_path.resolve()) if local_path.exists() else name, tokenizer


def _resolve_heldout(
    options: TokenizeOptions, stored: DataSettings | None
) -> tuple[HeldoutSetting | None, list[Item] | None]:
    stored_heldout = stored.heldout if stored else None
    path = options.heldout
    if path is None and stored is None:
        path = find_default_heldout()
        if path:
            logger.info(f"Removing the items of {path} from the data; --no-heldout keeps them")
    if path is None and stored_heldout:
        return stored_heldout.with_values({"method": options.decontamination or stored_heldout.method}), None
    if not path:
        if options.decontamination:
            raise UserError(f"--decontamination {options.decontamination} needs a held-out set; pass --heldout")
        return None, None

    items = read_items(path)
    heldout_hash = compute_heldout_hash(items)
    stored_method = stored_heldout.method if stored_heldout and stored_heldout.hash == heldout_hash else None
    return HeldoutSetting(hash=heldout_hash, method=options.decontamination or stored_method or "ngram"), items


def _resolve_mix(given: Mix | None, downloaded: Mix | None, stored: DataSettings) -> tuple[Mix | None, bool]:
    """Return the mix, and whether it follows that of `laoyao download`. A mix that was given takes precedence."""
    if given:
        return given.keep_previous_defaults(stored.mix), False
    if downloaded:
        downloaded = downloaded.keep_previous_defaults(stored.mix)
        if stored.mix is None or stored.mix_from_download or stored.mix.categories == downloaded.categories:
            return downloaded, True
    return stored.mix, stored.mix_from_download


def create_stored_settings(resolved: ResolvedSettings, check: TokenizerCheck) -> StoredSettings:
    """Return the part of the settings that determines a split's tokens."""
    heldout = resolved.settings.heldout
    stored_settings: StoredSettings = {
        "tokenizer_sha256": resolved.tokenizer.sha256,
        "vocab_size": check.vocab_size,
        "end_token": check.eos_token_id,
        "max_seq_len": resolved.settings.max_seq_len,
        "heldout_hash": heldout.hash if heldout else None,
    }
    if heldout and heldout.method != "exact":
        stored_settings["decontamination"] = heldout.method
    return stored_settings
