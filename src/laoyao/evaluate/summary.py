"""Aggregation of scored rows into metrics, and the paired comparison of two evaluations."""

import math
from collections.abc import Sequence
from typing import Literal

from laoyao.errors import UserError
from laoyao.evaluate.records import Comparison, MetricDifferences, Metrics, PairedDifference, ScoredRow

Z_SCORE_95 = 1.959964  # of a two-sided 95% interval of the normal distribution
MAX_PERPLEXITY_EXPONENT = 700  # math.exp overflows above 709

PredictionKey = Literal["pick_avg_norm", "pick_sum"]
RowPair = tuple[ScoredRow, ScoredRow]


def compute_wilson_interval(proportion: float, sample_count: int) -> list[float]:
    """Return the lower and upper bound of the 95% Wilson score interval of `proportion`."""
    z_squared = Z_SCORE_95**2
    denominator = 1 + z_squared / sample_count
    center = (proportion + z_squared / (2 * sample_count)) / denominator
    variance = proportion * (1 - proportion) / sample_count + z_squared / (4 * sample_count**2)
    half_width = Z_SCORE_95 * math.sqrt(variance) / denominator
    return [max(0.0, center - half_width), min(1.0, center + half_width)]


def _score_prediction(row: ScoredRow, prediction_key: PredictionKey) -> int:
    """Return 1 if the prediction is correct, and otherwise 0."""
    return 1 if row[prediction_key] == row["gold"] else 0


def _compute_accuracy(
    mcq_rows: Sequence[ScoredRow], prediction_key: PredictionKey
) -> tuple[float | None, list[float] | None]:
    """Return the accuracy and its 95% interval, which are None without rows."""
    if not mcq_rows:
        return None, None
    accuracy = sum(_score_prediction(row, prediction_key) for row in mcq_rows) / len(mcq_rows)
    return accuracy, compute_wilson_interval(accuracy, len(mcq_rows))


def _compute_chance_accuracy(mcq_rows: Sequence[ScoredRow]) -> float | None:
    if not mcq_rows:
        return None
    return math.fsum(1 / len(row["choices"]) for row in mcq_rows) / len(mcq_rows)


def compute_metrics(rows: Sequence[ScoredRow]) -> Metrics:
    """Aggregate one or more rows."""
    total_nll = math.fsum(row["nll"] for row in rows)
    token_count = sum(row["tokens"] for row in rows)
    byte_count = sum(row["bytes"] for row in rows)
    loss = total_nll / token_count
    mcq_rows = [row for row in rows if row["is_mcq"]]
    normalized_accuracy, normalized_interval = _compute_accuracy(mcq_rows, "pick_avg_norm")
    summed_accuracy, summed_interval = _compute_accuracy(mcq_rows, "pick_sum")
    return {
        "items": len(rows),
        "tokens": token_count,
        "truncated": sum(1 for row in rows if row["truncated"]),
        "mcq_items": len(mcq_rows),
        "loss": loss,
        "ppl": math.exp(min(loss, MAX_PERPLEXITY_EXPONENT)),
        "bits_per_byte": total_nll / math.log(2) / byte_count,
        "mcq_chance": _compute_chance_accuracy(mcq_rows),
        "mcq_acc_avg_norm": normalized_accuracy,
        "mcq_acc_avg_norm_ci95": normalized_interval,
        "mcq_acc_sum": summed_accuracy,
        "mcq_acc_sum_ci95": summed_interval,
    }


def compute_category_metrics(rows: Sequence[ScoredRow]) -> dict[str, Metrics]:
    """Aggregate the rows of each category, in alphabetical order."""
    categories = sorted({row["category"] for row in rows})
    return {category: compute_metrics([row for row in rows if row["category"] == category]) for category in categories}


def _estimate_paired_difference(differences: Sequence[float], weights: Sequence[float]) -> PairedDifference | None:
    """Return `sum(differences) / sum(weights)`, with the 95% interval of that ratio estimator over the items."""
    item_count = len(weights)
    if item_count == 0:
        return None
    total_weight = sum(weights)
    mean = math.fsum(differences) / total_weight
    if item_count == 1:
        return {"difference": mean, "ci95": None}
    squared_residual_sum = math.fsum(
        (difference - mean * weight) ** 2 for difference, weight in zip(differences, weights, strict=True)
    )
    half_width = Z_SCORE_95 * math.sqrt(squared_residual_sum * item_count / (item_count - 1)) / total_weight
    return {"difference": mean, "ci95": [mean - half_width, mean + half_width]}


def _compare_pairs(pairs: Sequence[RowPair]) -> MetricDifferences:
    bit_differences = [(second["nll"] - first["nll"]) / math.log(2) for first, second in pairs]
    byte_counts = [first["bytes"] for first, _ in pairs]
    accuracy_differences = [
        _score_prediction(second, "pick_avg_norm") - _score_prediction(first, "pick_avg_norm")
        for first, second in pairs
        if first["is_mcq"]
    ]
    return {
        "items": len(pairs),
        "bits_per_byte": _estimate_paired_difference(bit_differences, byte_counts),
        "mcq_acc_avg_norm": _estimate_paired_difference(accuracy_differences, [1] * len(accuracy_differences)),
    }


def _get_pairing_key(row: ScoredRow) -> tuple[str, int, bool]:
    """Rows with equal keys scored the same text. Truncation changes the byte count."""
    return row["id"], row["bytes"], row["is_mcq"]


def compare_rows(first_rows: Sequence[ScoredRow], second_rows: Sequence[ScoredRow]) -> Comparison:
    """Return the second evaluation's metrics minus the first's, on the items for which both scored the same text."""
    second_rows_by_key = {_get_pairing_key(row): row for row in second_rows}
    pairs: list[RowPair] = []
    pairs_by_category: dict[str, list[RowPair]] = {}
    for first in first_rows:
        second = second_rows_by_key.get(_get_pairing_key(first))
        if second is not None:
            pairs.append((first, second))
            pairs_by_category.setdefault(first["category"], []).append((first, second))
    if not pairs:
        raise UserError("the two results have no item in common; evaluate both models with the same --data")
    return {
        "categories": {category: _compare_pairs(pairs_by_category[category]) for category in sorted(pairs_by_category)},
        "overall": _compare_pairs(pairs),
    }
