"""Select the files or shards that fill each category's token budget."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from laoyao.config import Mix, Source


class Candidate(NamedTuple):
    """A file or a shard that could be selected."""

    category: str
    source_index: int
    token_count: float


def select_within_budgets(candidates: Sequence[Candidate], mix: Mix | None, categories: Iterable[str]) -> list[int]:
    """Return the indices of each category's first candidates, up to and including the one that fills its budget.

    What one of `categories` lacks is added to the budget of its fallback category.
    """
    if mix is None or mix.total_tokens is None:
        return list(range(len(candidates)))
    indices_by_category: dict[str, list[int]] = {}
    available_tokens = Counter[str]()
    for index, candidate in enumerate(candidates):
        indices_by_category.setdefault(candidate.category, []).append(index)
        available_tokens[candidate.category] += round(candidate.token_count)
    budgets = mix.compute_budgets(available_tokens, categories)

    selected_indices = []
    for category, indices in indices_by_category.items():
        sources = mix.categories[category].sources if category in mix.categories else ()
        remaining_tokens = budgets.get(category, math.inf)
        for index in _interleave_sources(candidates, indices, sources):
            if remaining_tokens <= 0:
                break
            remaining_tokens -= candidates[index].token_count
            selected_indices.append(index)
    return sorted(selected_indices)


def _interleave_sources(
    candidates: Sequence[Candidate], indices: list[int], sources: Sequence[Source]
) -> Iterator[int]:
    """Yield the next of `indices` from the source that is furthest below its weight, or in order without weights."""
    weights = [source.weight for source in sources if source.weight]
    if not weights:
        yield from indices
        return
    queues: dict[int, deque[int]] = {}
    for index in indices:
        queues.setdefault(candidates[index].source_index, deque()).append(index)
    heap = sorted((0.0, source_index) for source_index in queues)
    while heap:
        weighted_tokens, source_index = heapq.heappop(heap)
        index = queues[source_index].popleft()
        yield index
        if queues[source_index]:
            weighted_tokens += candidates[index].token_count / weights[source_index]
            heapq.heappush(heap, (weighted_tokens, source_index))
