"""The identity of an evaluation. Stored rows are reused only for the same model, items and configuration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from laoyao.data.heldout import Item
from laoyao.utils.files import compute_fingerprint

FORMAT_VERSION = 2


@dataclass(frozen=True)
class EvaluationConfig:
    """The options of `laoyao eval` that affect the scores."""

    model_name: str
    device_name: str = "auto"
    dtype_name: str = "float32"
    max_length: int | None = None
    tokenizer_name: str | None = None
    trust_remote_code: bool = False


def compute_fingerprints(
    config: EvaluationConfig, items: Sequence[Item], ignored_files: Sequence[str]
) -> dict[int, str]:
    """Return the evaluation's fingerprint in each format version. `ignored_files` are not part of the model.

    Users have stored these hashes, so every key, its order and the version 1 type names must stay as they are.
    """
    config_fields = {
        "model": config.model_name,
        "device": config.device_name,
        "dtype": config.dtype_name,
        "max_length": config.max_length,
        "tokenizer": config.tokenizer_name,
        "trust_remote_code": config.trust_remote_code,
    }
    file_stats = _list_file_stats(Path(config.model_name), ignored_files)
    item_rows = [
        {"id": item.id, "category": item.category, "prompt": item.prompt, "completion": item.completion}
        for item in items
    ]

    items_text = ", ".join(_format_version_1("Item", row) for row in item_rows)
    version_1_text = f"({_format_version_1('Evaluation', config_fields)}, {file_stats}, [{items_text}])"
    return {
        1: xxhash.xxh3_64_hexdigest(version_1_text.encode(errors="replace")),
        2: compute_fingerprint({"settings": config_fields, "files": file_stats, "items": item_rows}),
    }


def _list_file_stats(directory: Path, ignored_files: Sequence[str]) -> list[tuple[str, int, int]]:
    """Return each file's name, size in bytes and modification time in nanoseconds."""
    paths = sorted(path for path in directory.glob("*") if path.is_file() and path.name not in ignored_files)
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]


def _format_version_1(type_name: str, fields: Mapping[str, object]) -> str:
    """Reproduce the `repr` of a dataclass, which is what format version 1 hashes."""
    arguments = ", ".join(f"{name}={value!r}" for name, value in fields.items())
    return f"{type_name}({arguments})"
