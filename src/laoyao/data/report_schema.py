"""The counts that a manifest stores, and that `laoyao tokenize --json` and `laoyao inspect --json` print."""

from typing import TypedDict


class CategoryCounts(TypedDict):
    """One category's documents."""

    documents: int
    """Those that are trained on. The other counts are of documents that are not."""
    tokens: int
    duplicates: int
    heldout: int
    validation: int


class ContaminationReport(TypedDict):
    """The documents that contain a held-out item."""

    items: dict[str, int]
    """Their number for each item that matches any, by id."""
    sources: dict[str, int]
    """Their number for each input file or shard that has any."""
    unidentifiable_items: list[str]
    """The ids of the items that are too short or too generic to match."""
    boilerplate_ngrams: int
    """The number of n-grams that do not identify an item, because several items have them."""


class TokenizationReport(TypedDict):
    """The part of `laoyao tokenize --json` that describes the data. The manifest stores it."""

    skipped: dict[str, int]
    """The number of skipped rows for each reason."""
    categories: dict[str, CategoryCounts]
    invalid_rows: dict[str, list[str]]
    """The line number and the cause of the first invalid rows of each file, by path."""
    ignored: dict[str, str]
    """The reason that each file was not read, by path."""
    contamination: ContaminationReport | None
