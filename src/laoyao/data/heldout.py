"""Locate, read, sample and serialize held-out items."""

import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from laoyao.config.mix import normalize_category_name
from laoyao.errors import UserError, require_path
from laoyao.utils.files import serialize_row

ITEMS_FILE = "heldout_2p8k_sft_prompt_completion.jsonl"
TEXT_FILE = "heldout_2p8k_packed_text.jsonl"
DEFAULT_DIRECTORY = Path("dataset/val/data")
REPOSITORY_ROOT = Path(__file__).parents[3]
MAX_FILE_BYTES = 2**30


@dataclass(frozen=True)
class Item:
    """One held-out example. Evaluation scores `completion` given `prompt`."""

    id: str
    category: str
    prompt: str
    completion: str

    @property
    def text(self) -> str:
        return self.prompt + self.completion


def read_items(path: Path) -> list[Item]:
    """Read a JSONL file, or `ITEMS_FILE` if `path` is a directory.

    Each row has `prompt` and `completion`, or has `text`, which is a completion with an empty prompt.
    """
    require_path(path, "the held-out file")
    if path.is_dir():
        path = require_path(path / ITEMS_FILE, "the held-out file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the limit of 1 GiB for a held-out set; use a subset")
    items_by_id: dict[str, Item] = {}
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            try:
                item = _parse_line(line, line_number)
            except ValueError as error:
                raise UserError(f"{path}, line {line_number}: {error}") from None
            if item is None:
                continue
            if item.id in items_by_id:
                raise UserError(f"{path}, line {line_number}: duplicate id '{item.id}'; give each item a unique id")
            items_by_id[item.id] = item
    if not items_by_id:
        raise UserError(f"{path} has no items")
    return list(items_by_id.values())


def _parse_line(line: bytes, line_number: int) -> Item | None:
    """Return the line's item, or None if the line is blank. Raise `ValueError` if it is invalid."""
    text = line.decode("utf-8-sig").strip()
    if not text:
        return None
    try:
        row = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"invalid JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError(f"expected a JSON object, got {type(row).__name__}")

    fields = {key.strip().lower(): value for key, value in row.items() if value is not None}
    if "completion" in fields:
        prompt = fields.get("prompt")
        completion = fields["completion"]
    else:
        prompt = ""
        completion = fields.get("text")
    if not isinstance(prompt, str) or not isinstance(completion, str):
        actual_keys = ", ".join(fields) or "no keys"
        raise ValueError(f"expected the strings 'prompt' and 'completion', or 'text'; got {actual_keys}")
    if not completion:
        raise ValueError("the completion is empty")
    (prompt + completion).encode()  # raises UnicodeEncodeError, a ValueError, for an unpaired surrogate
    category = normalize_category_name(str(fields.get("category", ""))) or "all"
    if category == "overall":
        raise ValueError("category='overall' is reserved for the totals; rename the category")
    item_id = str(fields.get("id", f"line-{line_number}"))
    return Item(item_id, category, prompt, completion)


def interleave_categories[T](pairs: Iterable[tuple[str, T]]) -> list[tuple[str, T]]:
    """Order `(category, value)` pairs round-robin by category, so that every prefix is balanced."""
    pairs_by_category: dict[str, list[tuple[str, T]]] = {}
    for category, value in pairs:
        pairs_by_category.setdefault(category, []).append((category, value))
    rounds = itertools.zip_longest(*pairs_by_category.values())
    return [pair for pair in itertools.chain.from_iterable(rounds) if pair is not None]


def sample_items(items: Sequence[Item], count: int | None) -> list[Item]:
    """Select `count` items evenly from the categories, or all items if `count` is None.

    The selection is deterministic and independent of the order of `items`. The result preserves that order.
    """
    shuffled_items = sorted(items, key=lambda item: (item.category, xxhash.xxh3_64_intdigest(item.id.encode())))
    interleaved = interleave_categories((item.category, item) for item in shuffled_items)
    selected_ids = {item.id for _, item in interleaved[:count]}
    return [item for item in items if item.id in selected_ids]


def serialize_items(items: Sequence[Item]) -> dict[str, bytes]:
    """Return the contents of `ITEMS_FILE`, with prompts and completions, and `TEXT_FILE`, with the two concatenated."""
    item_rows = [
        {"id": item.id, "category": item.category, "prompt": item.prompt, "completion": item.completion}
        for item in items
    ]
    text_rows = [{"id": item.id, "category": item.category, "text": item.text} for item in items]
    return {
        ITEMS_FILE: "".join(map(serialize_row, item_rows)).encode(),
        TEXT_FILE: "".join(map(serialize_row, text_rows)).encode(),
    }


def compute_heldout_hash(items: Sequence[Item]) -> str:
    """Return a hash of the prompts and completions of a held-out set.

    Shard metadata stores this hash, so its input must remain the `repr` of a plain list of string tuples.
    """
    pairs = [(item.prompt, item.completion) for item in items]
    return xxhash.xxh3_64_hexdigest(repr(pairs).encode())


def find_default_heldout() -> Path | None:
    """Return the set that `laoyao heldout` built in the working directory or in the checkout, if there is one."""
    for root in (Path(), REPOSITORY_ROOT):
        path = root / DEFAULT_DIRECTORY / ITEMS_FILE
        if path.exists():
            return path
    return None
