"""The tokens that tokenization kept from each downloaded file, from which `laoyao download` tops up a category."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from laoyao.config import Mix
from laoyao.data.corpus import MEASURED_YIELD_FILE, find_download_directory
from laoyao.data.encoded_shard import Partition, Role
from laoyao.data.report_schema import TokenizationReport
from laoyao.data.split_plan import PlannedSplit
from laoyao.utils.files import read_record, write_record
from laoyao.utils.formatting import format_count
from laoyao.utils.logging import logger


def read_measured_yield(download_directory: Path) -> dict[str, int]:
    """Return the token count of each measured file, by its path relative to `download_directory`."""
    path = download_directory / MEASURED_YIELD_FILE
    return read_record(path)["tokens"] if path.exists() else {}


def record_measured_yield(splits: Sequence[PlannedSplit], partitions: Iterable[tuple[PlannedSplit, Partition]]) -> None:
    """Store each downloaded file's token count beside it. For a partly used file, the count is extrapolated."""
    token_counts = Counter[str]()
    used_splits = set()
    for planned, partition in partitions:
        token_counts[planned.input_file.path] += partition[Role.TRAINING]["tokens"] if Role.TRAINING in partition else 0
        used_splits.add(planned)
    used_bytes = Counter[str]()
    total_bytes = Counter[str]()
    roots = {}
    for planned in splits:
        path = planned.input_file.path
        total_bytes[path] += planned.split.size_bytes
        if planned in used_splits or (planned.metadata and not planned.metadata["shards"]):
            used_bytes[path] += planned.split.size_bytes
        if planned.input_file.root:
            roots[path] = Path(planned.input_file.root)

    directories = {root: find_download_directory(root) for root in set(roots.values())}
    yields: dict[Path, dict[str, int]] = {}
    for path, root in roots.items():
        directory = directories[root]
        if directory and used_bytes[path]:
            token_count = token_counts[path] * total_bytes[path] // used_bytes[path]
            yields.setdefault(directory, {})[str(Path(path).relative_to(directory))] = token_count
    for directory, file_tokens in yields.items():
        with suppress(OSError):  # the corpus may be read-only
            write_record(directory / MEASURED_YIELD_FILE, {"tokens": read_measured_yield(directory) | file_tokens})


def warn_about_shortfalls(mix: Mix | None, report: TokenizationReport) -> None:
    """Log each downloadable category that is below its token budget, and has no fallback category."""
    if mix is None:
        return
    token_counts = {name: counts["tokens"] for name, counts in report["categories"].items()}
    for name, budget in mix.compute_budgets(token_counts, mix.categories).items():
        category = mix.categories[name]
        can_download = any(source.repo for source in category.sources)
        if can_download and not category.filler and 0 < token_counts.get(name, 0) < budget:
            logger.warning(
                f"{name} has {format_count(token_counts[name])} of its {format_count(budget)} tokens; "
                "to add more, run `laoyao download` and this command again"
            )
