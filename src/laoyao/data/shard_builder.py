"""Tokenize the splits that the token budgets need, and partition their shards.

The result depends only on the splits and the settings. It does not depend on which splits were tokenized already, or
on the order in which workers finish.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from laoyao.config import Mix
from laoyao.data.budget import Candidate, select_within_budgets
from laoyao.data.corpus import InputErrors
from laoyao.data.data_record import DataSettings
from laoyao.data.document_roles import DocumentRoles
from laoyao.data.encoded_shard import EncodedShard, Partition
from laoyao.data.indexed import get_token_dtype
from laoyao.data.leases import LeaseRequest, run_with_lease
from laoyao.data.split_encoder import EncodingTask, encode_split, list_encoded_shards
from laoyao.data.split_plan import PlannedSplit
from laoyao.data.worker_pool import WorkerPool, raise_first_error
from laoyao.errors import UserError

# From this round of a search onward, estimates are halved each time, which bounds the number of rounds.
FIRST_DISCOUNTED_ROUND = 8


@dataclass(frozen=True)
class SelectedShard:
    """A shard within the budget. `shard` is None for a split that has no documents, or is not tokenized yet."""

    planned: PlannedSplit
    shard: EncodedShard | None

    @property
    def category(self) -> str:
        return self.shard.metadata["category"] if self.shard else self.planned.split.file.category

    @property
    def key(self) -> str | PlannedSplit:
        """Two inputs with the same name and tokens have the same shard, which is listed once."""
        return self.shard.key if self.shard else self.planned


@dataclass(frozen=True)
class BuildResult:
    """The contents of a data directory."""

    splits: list[PlannedSplit]
    """The splits within the budgets, including those without documents."""
    partitions: list[tuple[PlannedSplit, Partition]]
    """In order of precedence."""


def _compute_discount(round_index: int) -> float:
    return 0.5 ** max(0, round_index - FIRST_DISCOUNTED_ROUND)


class ShardBuilder:
    """Builds the shards of `splits`, which are in path order. Unreadable files are recorded in `input_errors`."""

    def __init__(
        self,
        task: EncodingTask,
        splits: Sequence[PlannedSplit],
        settings: DataSettings,
        pool: WorkerPool,
        input_errors: InputErrors,
    ) -> None:
        self._task = task
        self._splits = splits
        self._settings = settings
        self._pool = pool
        self._input_errors = input_errors
        self.encoded_count = 0

    def close(self) -> None:
        """End the pool's workers."""
        self._pool.close()

    def build_shards(self) -> BuildResult:
        """Select shards until each budget is filled by the tokens that remain after partitioning, and write them."""
        mix = self._settings.mix
        selected_keys: set[str | PlannedSplit] = set()
        training_tokens: dict[str, int] = {}
        for round_index in itertools.count():
            selection = self.encode_within_budgets(mix, training_tokens, _compute_discount(round_index))
            if round_index and all(selected.key in selected_keys for selected in selection):
                break
            selected_keys.update(selected.key for selected in selection)
            selection = [selected for selected in self._list_shards() if selected.key in selected_keys]
            selection.sort(key=lambda selected: selected.planned.call)
            selected_splits = list(dict.fromkeys(selected.planned for selected in selection))
            pairs = [(selected.planned, selected.shard) for selected in selection if selected.shard]
            roles = self._assign_roles(pairs)
            if mix is None or mix.total_tokens is None:
                break
            training_tokens = {shard.key: roles.count_training_tokens(index) for index, (_, shard) in enumerate(pairs)}
        return BuildResult(selected_splits, self._write_partitions(pairs, roles))

    def encode_within_budgets(
        self, mix: Mix | None, known_tokens: dict[str, int] | None = None, discount: float = 1.0
    ) -> list[SelectedShard]:
        """Tokenize splits until those that fill the budgets of `mix` are known, and return their shards.

        `known_tokens` replaces the token counts of some shards, by key. `discount` scales those of the others.
        """
        # The categories of these splits are unknown until they are read.
        self._encode_splits([planned for planned in self._splits if planned.split.file.uses_category_column])
        for round_index in itertools.count():
            # Within a category, the shards of earlier calls come first, and then those of earlier sources.
            shards = sorted(
                self._list_shards(),
                key=lambda selected: (selected.planned.call, selected.planned.split.file.source_index),
            )
            estimate_tokens = self._create_estimator(mix, discount * _compute_discount(round_index))
            candidates = []
            for selected in shards:
                if selected.shard:
                    token_count = (known_tokens or {}).get(
                        selected.shard.key, discount * selected.shard.metadata["tokens"]
                    )
                else:
                    token_count = 0 if selected.planned.metadata else estimate_tokens(selected.planned)
                candidates.append(Candidate(selected.category, selected.planned.split.file.source_index, token_count))
            selection = [
                shards[index] for index in select_within_budgets(candidates, mix, mix.categories if mix else ())
            ]
            if not self._encode_splits([selected.planned for selected in selection]):
                break
        return selection

    def _list_shards(self) -> list[SelectedShard]:
        """Return the shards of the readable splits in path order, with a placeholder for each split that has none."""
        shards: dict[str | PlannedSplit, SelectedShard] = {}
        for planned in self._splits:
            if planned.input_file.path in self._input_errors:
                continue
            encoded_shards = (
                list_encoded_shards(self._task.data_directory, planned.metadata) if planned.metadata else []
            )
            for selected in [SelectedShard(planned, shard) for shard in encoded_shards] or [
                SelectedShard(planned, None)
            ]:
                if selected.key not in shards or planned.call < shards[selected.key].planned.call:
                    shards[selected.key] = selected
        return list(shards.values())

    def _create_estimator(self, mix: Mix | None, discount: float) -> Callable[[PlannedSplit], float]:
        """Estimate a split's tokens from the yield of its source. Until that is known, one split fills any budget."""
        token_counts = Counter[tuple[str, int]]()
        byte_counts = Counter[tuple[str, int]]()
        for planned in self._splits:
            if planned.metadata:
                file = planned.split.file
                token_counts[file.category, file.source_index] += sum(
                    shard["tokens"] for shard in planned.metadata["shards"]
                )
                byte_counts[file.category, file.source_index] += planned.split.size_bytes

        def estimate_tokens(planned: PlannedSplit) -> float:
            source = (planned.split.file.category, planned.split.file.source_index)
            if not token_counts[source] or not byte_counts[source]:
                return discount * (mix.total_tokens or 0 if mix else 0)
            return discount * planned.split.size_bytes * token_counts[source] / byte_counts[source]

        return estimate_tokens

    def _encode_splits(self, splits: Sequence[PlannedSplit]) -> bool:
        """Tokenize those of `splits` that need it, and return whether there were any."""
        pending = [
            planned
            for planned in splits
            if planned.metadata is None and planned.input_file.path not in self._input_errors
        ]
        results = self._pool.run_tasks(
            "tokenize",
            [planned.split.size_bytes for planned in pending],
            lambda index: partial(encode_split, self._task, pending[index].split, pending[index].fingerprint),
        )
        for planned, result in zip(pending, results, strict=True):
            if isinstance(result, Exception):
                self._input_errors.record_error(planned.input_file.path, result)
            else:
                planned.metadata = result
                self.encoded_count += 1
        for planned in splits:
            self._validate_row_categories(planned)
        return bool(pending)

    def _validate_row_categories(self, planned: PlannedSplit) -> None:
        """A source's filters apply to files, so they would miss rows that reach their category through a column."""
        mix = self._settings.mix
        if not (mix and planned.metadata and planned.split.file.uses_category_column) or planned.input_file.reading:
            return
        for shard in planned.metadata["shards"]:
            category = mix.categories.get(shard["category"])
            if category and any(source.has_filters for source in category.sources):
                error = UserError(
                    f"its 'category' column has rows of '{shard['category']}', whose filters apply only to files in a "
                    "directory of that name; move those rows there, or remove the filters from the mix"
                )
                self._input_errors.record_error(planned.input_file.path, error)

    def _assign_roles(self, pairs: Sequence[tuple[PlannedSplit, EncodedShard]]) -> DocumentRoles:
        if self._task.is_staged:
            pending = [pair for pair in pairs if not pair[1].table_path.exists()]
            sizes = [_get_size_bytes(*pair) for pair in pending]
            raise_first_error(self._pool.run_tasks("hash", sizes, lambda index: pending[index][1].write_document_table))
        return DocumentRoles(
            [shard for _, shard in pairs],
            [planned.call for planned, _ in pairs],
            deduplicate=self._settings.deduplicate,
            validation_split=self._settings.validation_split,
        )

    def _write_partitions(
        self, pairs: Sequence[tuple[PlannedSplit, EncodedShard]], roles: DocumentRoles
    ) -> list[tuple[PlannedSplit, Partition]]:
        partitions = [shard.find_partition(roles.compute_roles(index)) for index, (_, shard) in enumerate(pairs)]
        pending_indices = [index for index, partition in enumerate(partitions) if partition is None]

        def create_task(task_index: int) -> Callable[[], Partition | None]:
            index = pending_indices[task_index]
            planned, shard = pairs[index]
            split = planned.split
            request = LeaseRequest(shard.data_directory, shard.key, split.file.path, split.index, self._task.use_locks)
            return partial(run_with_lease, request, partial(shard.write_partition, roles.compute_roles(index)))

        sizes = [_get_size_bytes(*pairs[index]) for index in pending_indices]
        results = iter(raise_first_error(self._pool.run_tasks("partition", sizes, create_task)))
        return [
            (planned, partition or next(results)) for (planned, _), partition in zip(pairs, partitions, strict=True)
        ]


def _get_size_bytes(planned: PlannedSplit, shard: EncodedShard) -> int:
    return shard.metadata["tokens"] * get_token_dtype(planned.fingerprint["settings"]["vocab_size"]).itemsize
