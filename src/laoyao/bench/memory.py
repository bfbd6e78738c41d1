"""`laoyao bench memory`: compares the planner's estimate of tensor memory with the measured peak."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from laoyao.config import load_recipe
from laoyao.data.synthetic import write_documents
from laoyao.plan.hardware import detect_hardware
from laoyao.plan.memory import estimate_peak_memory
from laoyao.run.directory import RunDirectory
from laoyao.train.rank_group import RankGroup
from laoyao.utils.formatting import format_bytes
from laoyao.utils.logging import logger

RECIPE_NAME = "small"
TIMEOUT_SECONDS = 900  # for each case
MAX_CPU_RANK_COUNT = 2
DATA_TOKEN_COUNT = 2**17
COMMON_OVERRIDES = (
    "model.layers=4 model.moe_layers=[1,3] model.vocab_size=12000 seq_length=1024 micro_batch_size=1 recompute=none"
)
REFERENCE_OVERRIDES = (
    "chunked_loss=false fused_layers=false document_masking=false model.capacity_factor=1.25 recompute=full"
)
# Each case is a rank count followed by overrides. None of them was used to derive the estimate.
CASES = [
    "1",
    "1 micro_batch_size=3",
    "1 micro_batch_size=3 recompute=full",
    "1 seq_length=3072 model.moe_layers=[0,1,2]",
    "1 model.vocab_size=70000 model.top_k=2 micro_batch_size=2",
    "1 model.hidden_size=576 model.query_groups=3 model.mlp_size=2304 model.expert_size=512 micro_batch_size=2",
    "1 model.layers=8 model.experts=6 model.expert_size=1024 micro_batch_size=2",
    "1 precision=fp32 micro_batch_size=2",
    f"1 {REFERENCE_OVERRIDES} micro_batch_size=2 model.vocab_size=64000",
    "2 micro_batch_size=2",
    "2 micro_batch_size=3 recompute=full model.vocab_size=30000",
    "2 micro_batch_size=2 expert_parallel=2",
]


class RankMemory(TypedDict):
    """One rank's peak tensor memory."""

    estimated_bytes: float
    measured_bytes: int


class CaseResult(TypedDict):
    """One row of `laoyao bench memory --json`, for the rank with the highest measured peak."""

    ranks: int
    settings: str
    counted: float  # the estimate, in bytes
    measured: int  # bytes
    ratio: float  # counted / measured


def measure_rank_memory(run_directory: str, data_directory: str, overrides: list[str]) -> RankMemory:
    """Train as one rank of a job, and return the estimated and the measured peak. This runs in a subprocess."""
    import torch
    import torch.distributed as dist

    from laoyao import api

    config = api.pretrain_config(RECIPE_NAME, run_dir=run_directory, data=data_directory, settings=overrides)
    config.checkpoint.save = None
    config.checkpoint.load = None
    on_gpu = torch.cuda.is_available()
    recipe = RunDirectory(Path(run_directory)).read_record().recipe
    estimated_bytes = sum(estimate_peak_memory(recipe, dist.get_world_size(), on_gpu=on_gpu).values())
    with torch.autograd.profiler.profile(enabled=not on_gpu, profile_memory=True) as profiler:
        api.pretrain(config)
    if on_gpu:
        measured_bytes = torch.cuda.max_memory_allocated()
    else:
        # The CPU allocator does not track its peak, so replay the allocations. Deallocations have negative sizes.
        events = profiler.kineto_results.events()
        allocations = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
        measured_bytes = max(itertools.accumulate(byte_count for _, byte_count in allocations))
    return {"estimated_bytes": estimated_bytes, "measured_bytes": measured_bytes}


def _measure_all_ranks(rank_count: int, case_overrides: list[str]) -> list[RankMemory]:
    overrides = [*COMMON_OVERRIDES.split(), *case_overrides, "train_iters=2", "optimizer.lr=1e-6", "preflight=false"]
    overrides.append("tune=false")
    recipe = load_recipe(RECIPE_NAME, overrides)
    overrides.append(f"global_batch_size={2 * rank_count * int(recipe.micro_batch_size)}")  # two micro-batches per rank
    with tempfile.TemporaryDirectory() as temporary_directory, RankGroup(rank_count) as group:
        directory = Path(temporary_directory)
        data_directory = write_documents(directory / "data", recipe.model.vocab_size, DATA_TOKEN_COUNT)
        arguments = {"run_directory": directory / "run", "data_directory": data_directory, "overrides": overrides}
        return group.call_function(f"{__name__}:measure_rank_memory", arguments, TIMEOUT_SECONDS)


def _run_case(rank_count: int, overrides: list[str]) -> CaseResult:
    peak = max(_measure_all_ranks(rank_count, overrides), key=lambda rank_memory: rank_memory["measured_bytes"])
    return {
        "ranks": rank_count,
        "settings": " ".join(overrides),
        "counted": peak["estimated_bytes"],
        "measured": peak["measured_bytes"],
        "ratio": peak["estimated_bytes"] / peak["measured_bytes"],
    }


def run_benchmark(cases: Sequence[str]) -> list[CaseResult]:
    """Measure each of `cases`, or of `CASES` if it is empty. Cases with too many ranks for this machine are skipped."""
    max_rank_count = detect_hardware().gpu_count or MAX_CPU_RANK_COUNT
    results = []
    for case in cases or CASES:
        rank_count, *overrides = case.split()
        if int(rank_count) <= max_rank_count:
            result = _run_case(int(rank_count), overrides)
            estimated = format_bytes(result["counted"])
            logger.info(f"{case}: estimated {estimated}, measured {format_bytes(result['measured'])}")
            results.append(result)
    return results
