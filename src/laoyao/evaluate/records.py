"""The schemas of the files and the `--json` output of `laoyao eval` and `laoyao compare`. Every key is public."""

from typing import NotRequired, TypedDict

from laoyao.export.provenance import ParityResult


class ChoiceScore(TypedDict):
    """The score of one continuation."""

    nll: float  # the negative log-likelihood in nats, summed over the tokens
    tokens: int


class ScoredRow(TypedDict):
    """A row of items.jsonl. `nll`, `tokens` and `bytes` describe the completion."""

    id: str
    category: str
    nll: float
    tokens: int
    bytes: int
    truncated: bool
    is_mcq: bool  # whether it is a multiple-choice question, which has the keys below
    gold: NotRequired[str]  # the correct label
    pick_avg_norm: NotRequired[str]  # the label predicted by mean log-likelihood per token
    pick_sum: NotRequired[str]  # the label predicted by summed log-likelihood
    choices: NotRequired[dict[str, ChoiceScore]]


class Metrics(TypedDict):
    """The aggregate of some rows. Without multiple-choice items, the accuracies and `mcq_chance` are None."""

    items: int
    tokens: int
    truncated: int
    mcq_items: int
    loss: float  # nats per token
    ppl: float
    bits_per_byte: float
    mcq_chance: float | None  # the expected accuracy of random guessing
    mcq_acc_avg_norm: float | None
    mcq_acc_avg_norm_ci95: list[float] | None
    mcq_acc_sum: float | None
    mcq_acc_sum_ci95: list[float] | None


class GeneratedSample(TypedDict):
    """A prompt and its greedy continuation."""

    prompt: str
    text: str


class ExportOrigin(TypedDict):
    """The fields of an export's provenance that the summary repeats."""

    checkpoint: str
    proof: ParityResult | None


class EvaluationSummary(TypedDict):
    """The contents of summary.json."""

    model: str
    step: int | None
    dtype: str
    export: ExportOrigin | None
    data: str
    max_length: int
    out_dir: str
    categories: dict[str, Metrics]
    overall: Metrics
    samples: list[GeneratedSample]


class PairedDifference(TypedDict):
    """A metric of the second evaluation minus that of the first."""

    difference: float
    ci95: list[float] | None  # None for a single item


class MetricDifferences(TypedDict):
    """The comparison of some items. A metric that applies to none of them is None."""

    items: int
    bits_per_byte: PairedDifference | None
    mcq_acc_avg_norm: PairedDifference | None


class Comparison(TypedDict):
    """The result of `laoyao compare`."""

    categories: dict[str, MetricDifferences]
    overall: MetricDifferences
