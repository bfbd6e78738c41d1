"""Count what tokenization kept and removed, for the manifest and the command's output."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from laoyao.data.decontamination import Detector
from laoyao.data.encoded_shard import Partition, Role
from laoyao.data.heldout import Item
from laoyao.data.report_schema import CategoryCounts, ContaminationReport, TokenizationReport
from laoyao.data.shard_metadata import SplitMetadata
from laoyao.data.split_plan import PlannedSplit
from laoyao.errors import UserError

# A benchmark has few copies of each item. An item that matches many documents is probably common text.
LARGE_CATEGORY_DOCUMENTS = 200
MAX_DOCUMENTS_PER_ITEM = 100
MAX_COMMON_TEXT_FRACTION = 0.05
# Losing most of a category this large suggests that the held-out file is the corpus itself.
VERY_LARGE_CATEGORY_DOCUMENTS = 10_000
MAX_REMOVED_FRACTION = 0.5


def create_contamination_report(
    items: Sequence[Item], detector: Detector, item_counts: Mapping[int, int], source_counts: Mapping[str, int]
) -> ContaminationReport:
    """Return the report for the document counts of each item index and each source, the largest first."""
    return {
        "items": {items[index].id: count for index, count in Counter(dict(sorted(item_counts.items()))).most_common()},
        "sources": {source: count for source, count in Counter(source_counts).most_common() if count},
        "unidentifiable_items": [items[index].id for index in detector.unidentifiable_indices],
        "boilerplate_ngrams": detector.boilerplate_ngram_count,
    }


def _list_metadata(splits: Iterable[PlannedSplit]) -> list[tuple[PlannedSplit, SplitMetadata]]:
    return [(planned, planned.metadata) for planned in splits if planned.metadata]


def count_item_matches(splits: Iterable[PlannedSplit]) -> dict[str, Counter[int]]:
    """Return, for each category, the number of documents that each item index removed."""
    item_counts: dict[str, Counter[int]] = defaultdict(Counter)
    for _, metadata in _list_metadata(splits):
        for category, contamination in metadata.get("contamination", {}).items():
            item_counts[category].update(dict(contamination["items"]))
    return item_counts


def create_report(
    splits: Sequence[PlannedSplit],
    partitions: Iterable[Partition],
    items: Sequence[Item] | None,
    detector: Detector | None,
) -> TokenizationReport:
    """Total the counts of `splits` and `partitions`."""
    categories: dict[str, CategoryCounts] = defaultdict(
        lambda: CategoryCounts(documents=0, tokens=0, duplicates=0, heldout=0, validation=0)
    )
    for partition in partitions:
        for role, shard in partition.items():
            counts = categories[shard["category"]]
            if role is Role.TRAINING:
                counts["documents"] += shard["documents"]
                counts["tokens"] += shard["tokens"]
            else:
                counts["validation" if role is Role.VALIDATION else "duplicates"] += shard["documents"]

    skip_counts = Counter(duplicate=sum(counts["duplicates"] for counts in categories.values()))
    source_counts = Counter[str]()
    line_offsets = Counter[str]()
    invalid_rows: dict[str, list[str]] = {}
    ignored = {}
    for planned, metadata in sorted(_list_metadata(splits), key=lambda pair: pair[0].split.index):
        path = planned.input_file.path
        skip_counts.update(metadata["skipped"])
        source_counts[path] += metadata["skipped"].get("heldout", 0)
        for category, contamination in metadata.get("contamination", {}).items():
            categories[category]["heldout"] += contamination["documents"]
        for line_number, cause in metadata.get("invalid_rows", ()):
            unit = "row" if planned.split.file.is_parquet else "line"
            invalid_rows.setdefault(path, []).append(f"{unit} {line_offsets[path] + line_number}: {cause}")
        line_offsets[path] += metadata.get("lines", 0)
        if "ignored" in metadata:
            ignored[path] = metadata["ignored"]

    contamination_report = None
    if items and detector:
        item_counts = sum(count_item_matches(splits).values(), Counter[int]())
        contamination_report = create_contamination_report(items, detector, item_counts, source_counts)
    return {
        "skipped": {reason: count for reason, count in sorted(skip_counts.items()) if count},
        "categories": dict(sorted(categories.items())),
        "invalid_rows": invalid_rows,
        "ignored": ignored,
        "contamination": contamination_report,
    }


def validate_removals(splits: Sequence[PlannedSplit], report: TokenizationReport, items: Sequence[Item]) -> None:
    """Raise `UserError` if decontamination has removed an implausible fraction of a large category."""
    for category, item_counts in count_item_matches(splits).items():
        counts = report["categories"][category]
        removed_count = counts["heldout"]
        document_count = removed_count + counts["documents"] + counts["duplicates"] + counts["validation"]
        common_text_count = min(
            removed_count, sum(count for count in item_counts.values() if count > MAX_DOCUMENTS_PER_ITEM)
        )
        limits = (
            (LARGE_CATEGORY_DOCUMENTS, common_text_count, MAX_COMMON_TEXT_FRACTION),
            (VERY_LARGE_CATEGORY_DOCUMENTS, removed_count, MAX_REMOVED_FRACTION),
        )
        if any(document_count >= size and count > fraction * document_count for size, count, fraction in limits):
            item_index, match_count = item_counts.most_common(1)[0]
            raise UserError(
                f"the held-out set would remove {removed_count:,} of the {document_count:,} documents of category "
                f"'{category}', and item '{items[item_index].id}' alone matches {match_count:,}; correct --heldout, "
                "or accept this with --allow-removals"
            )
