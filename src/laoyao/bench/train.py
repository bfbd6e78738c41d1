"""`laoyao bench train`: times optimizer steps of several variants, with the same model shape and tokens per step."""

import itertools
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from laoyao.bench.train_variants import OPTIMIZATIONS, SINGLE_RANK_VARIANT, TrainerOptions, Variant, VariantFactory
from laoyao.config import Recipe, load_recipe
from laoyao.config.schema import ConfigDict
from laoyao.data.manifest import read_manifest
from laoyao.data.synthetic import write_documents
from laoyao.errors import UserError, suggest_match
from laoyao.plan.hardware import Hardware, detect_hardware
from laoyao.train.measurements import Timing
from laoyao.train.recipe_resolution import resolve_world_size
from laoyao.utils import dependencies
from laoyao.utils.formatting import format_count
from laoyao.utils.logging import logger

SMALL_VOCAB_SIZE = 38720  # a quarter of the 2B model's, as the `small` recipe's hidden size is
REFERENCE_RANK_COUNT = 8
BASELINES = ("reference", "stock_megatron", "transformers")
UNMASKED_VARIANT = "fused layers"  # differs from the untuned default only in having no document masking
UNTUNED_VARIANT = "document masking"  # the default recipe on the reference's layers


class VariantSummary(TypedDict, total=False):
    """A variant's measurements over all rounds, or only `error` if it never ran. See also `Timing`."""

    error: str | None
    tokens_per_second: float
    mfu: float
    peak_memory: int
    seconds: list[float]
    layers: str
    own_kernels: list[str]
    attention_backend: str
    micro_batch_size: int
    counted_memory: float
    loss: float
    profile: ConfigDict


class TrainBenchmarkResult(TypedDict):
    """The output of `laoyao bench train --json`. Each ratio is a speedup."""

    recipe: str
    data: str
    hardware: str
    versions: dict[str, str]
    ranks: int
    tokens_per_step: int
    matmul_flops: float
    contenders: dict[str, VariantSummary]
    ratios: dict[str, float]  # by baseline, as are the next two
    ratios_without_document_masking: dict[str, float]
    ratios_with_fp8: dict[str, float]
    levers: dict[str, float]  # by optimization, relative to the variant before it
    scaling_efficiency: float | None  # the throughput of each rank, relative to that of a single rank


def load_benchmark_recipe(
    recipe_name: str, overrides: Sequence[str], data_directory: Path | None, rank_count: int
) -> Recipe:
    """Return the recipe to benchmark. Its global batch grows with `rank_count`, unless `overrides` sets it."""
    batch_size_per_rank = load_recipe(recipe_name).global_batch_size
    defaults = []
    if recipe_name.startswith("laoyao-2b"):
        batch_size_per_rank //= REFERENCE_RANK_COUNT
    else:
        defaults.append(f"model.vocab_size={SMALL_VOCAB_SIZE}")
    defaults.append(f"global_batch_size={batch_size_per_rank * rank_count}")
    recipe = load_recipe(recipe_name, [*defaults, *overrides])
    data_vocab_size = read_manifest(data_directory).vocab_size if data_directory else None
    if data_vocab_size:
        recipe = recipe.with_values({"model.vocab_size": data_vocab_size})
    return recipe


def _select_variants(variants: dict[str, Variant], names: Sequence[str], hardware: Hardware) -> dict[str, Variant]:
    """Return the variants in `names`, or if it is empty, all that the hardware supports."""
    for name in names:
        if name not in variants:
            raise UserError(f"--only '{name}' is not the name of a variant{suggest_match(name, variants)}")
    if not names:
        has_fp8_gpu = hardware.gpu_count > 0 and hardware.supports_fp8
        names = [name for name in variants if name != "fp8" or has_fp8_gpu]
        if not hardware.gpu_count:  # it equals "laoyao" there
            names.remove(UNTUNED_VARIANT)
    if "laoyao" in names and SINGLE_RANK_VARIANT in variants:
        names = [*names, SINGLE_RANK_VARIANT]
    return {name: variants[name] for name in names}


def _compute_throughput(results: Sequence[Timing]) -> float:
    step_seconds = [seconds for result in results for seconds in result["seconds"]]
    return results[0]["tokens_per_step"] / statistics.median(step_seconds)


def _run_rounds(variants: dict[str, Variant], round_count: int) -> None:
    for round_number in range(1, round_count + 1):
        for name, variant in variants.items():
            variant.run_round()
            if variant.error is None:
                tokens_per_second = _compute_throughput(variant.results[-1:])
                logger.info(f"Round {round_number}, {name}: {format_count(tokens_per_second)} tokens/s")
            else:
                logger.info(f"Round {round_number}, {name}: {variant.error}")


def _summarize_variant(variant: Variant, peak_flops: float) -> VariantSummary:
    """`peak_flops` is that of all of the variant's ranks."""
    if not variant.results:
        return {"error": variant.error}
    step_seconds = [seconds for result in variant.results for seconds in result["seconds"]]
    tokens_per_second = _compute_throughput(variant.results)
    last_result = variant.results[-1]
    summary: VariantSummary = {
        "tokens_per_second": tokens_per_second,
        "mfu": tokens_per_second * last_result["flops_per_token"] / peak_flops,
        "peak_memory": max(result["peak_memory"] for result in variant.results),
        "seconds": step_seconds,
    }
    for key in ("layers", "own_kernels", "attention_backend", "micro_batch_size", "counted_memory", "loss", "profile"):
        if key in last_result:
            summary[key] = last_result[key]
    return summary


def _compute_baseline_speedups(speeds: dict[str, float], variant_name: str) -> dict[str, float]:
    if variant_name not in speeds:
        return {}
    return {baseline: speeds[variant_name] / speeds[baseline] for baseline in BASELINES if baseline in speeds}


def _compute_optimization_speedups(speeds: dict[str, float]) -> dict[str, float]:
    """Without the untuned variant, the gain of "laoyao" counts as that of document masking."""
    names = ["reference", *OPTIMIZATIONS, "laoyao", "fp8"]
    labels = {"laoyao": "tuned backend"}
    if UNTUNED_VARIANT not in speeds:
        names.remove(UNTUNED_VARIANT)
        labels = {"laoyao": UNTUNED_VARIANT}
    return {
        labels.get(name, name): speeds[name] / speeds[previous_name]
        for previous_name, name in itertools.pairwise(names)
        if previous_name in speeds and name in speeds
    }


def _compute_scaling_efficiency(speeds: dict[str, float], rank_count: int) -> float | None:
    if "laoyao" in speeds and SINGLE_RANK_VARIANT in speeds:
        return speeds["laoyao"] / rank_count / speeds[SINGLE_RANK_VARIANT]
    return None


def run_benchmark(
    recipe_name: str | None,
    overrides: Sequence[str],
    data_directory: Path | None,
    variant_names: Sequence[str],
    step_count: int,
    round_count: int,
    rank_count: int = 1,
    profile: bool = False,
    lock_path: Path | None = None,
) -> TrainBenchmarkResult:
    """Time the variants, and return their throughput and speedups.

    Args:
        recipe_name: Defaults to `laoyao-2b` on a GPU and to `small` on a CPU.
        overrides: Changes to the recipe, each in the form `key=value`.
        data_directory: Tokenized shards. Defaults to synthetic documents.
        variant_names: The variants to run. If empty, all that the hardware supports.
        step_count: The timed steps of each variant in each round.
        round_count: How many times each variant runs.
        rank_count: The ranks on this node. With several, Laoyao is also timed on one, for the scaling efficiency.
        profile: Whether to profile one more step of each Megatron variant.
        lock_path: A lock file. Concurrent benchmarks that share it import in parallel, but train one at a time.
    """
    hardware = detect_hardware()
    recipe_name = recipe_name or ("laoyao-2b" if hardware.gpu_count else "small")
    resolve_world_size(rank_count, 1, None, hardware)  # raises if there are too few GPUs
    recipe = load_benchmark_recipe(recipe_name, overrides, data_directory, rank_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        shard_directory = data_directory
        if shard_directory is None:
            token_count = (step_count + 4) * recipe.tokens_per_step  # includes the warm-up and profiled steps
            shard_directory = write_documents(work_directory / "data", recipe.model.vocab_size, token_count)
        options = TrainerOptions(shard_directory.resolve(), work_directory, step_count, profile, lock_path)
        factory = VariantFactory(recipe, hardware, rank_count, options)
        variants = _select_variants(factory.create_variants(), variant_names, hardware)
        _run_rounds(variants, round_count)

    results = [result for variant in variants.values() for result in variant.results]
    matmul_flops = max((result.get("matmul_flops", 0) for result in results), default=0)
    peak_flops = hardware.peak_flops or matmul_flops or math.inf
    summaries = {
        name: _summarize_variant(variant, peak_flops if name == SINGLE_RANK_VARIANT else peak_flops * rank_count)
        for name, variant in variants.items()
    }
    speeds = {name: summary["tokens_per_second"] for name, summary in summaries.items() if "error" not in summary}
    return {
        "recipe": recipe_name,
        "data": str(data_directory or "seeded documents"),
        "hardware": hardware.name,
        "versions": dependencies.get_versions(),
        "ranks": rank_count,
        "tokens_per_step": recipe.tokens_per_step,
        "matmul_flops": matmul_flops,
        "contenders": summaries,
        "ratios": _compute_baseline_speedups(speeds, "laoyao"),
        "ratios_without_document_masking": _compute_baseline_speedups(speeds, UNMASKED_VARIANT),
        "ratios_with_fp8": _compute_baseline_speedups(speeds, "fp8"),
        "levers": _compute_optimization_speedups(speeds),
        "scaling_efficiency": _compute_scaling_efficiency(speeds, rank_count),
    }
