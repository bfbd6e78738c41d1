"""Resolves a recipe's `auto` settings, and checks that the result fits in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from laoyao.config import Recipe
from laoyao.errors import UserError
from laoyao.plan.hardware import GIB, Hardware
from laoyao.plan.memory import MemoryBreakdown, estimate_peak_memory
from laoyao.run.record import MemorySample
from laoyao.utils.formatting import format_bytes
from laoyao.utils.logging import logger


class DeviceProfile(NamedTuple):
    """The planner's constants for one type of device."""

    max_micro_batch_tokens: int  # a larger micro-batch is no faster
    fragmentation_factor: float  # the allocator's memory, relative to that of the tensors
    library_bytes: int  # memory outside the allocator


# A GPU is fastest with large GEMMs, and a CPU when the activations fit in its caches.
GPU_PROFILE = DeviceProfile(max_micro_batch_tokens=65536, fragmentation_factor=1.05, library_bytes=4 * GIB)
CPU_PROFILE = DeviceProfile(max_micro_batch_tokens=2048, fragmentation_factor=1.5, library_bytes=GIB)

TUNED_MICRO_BATCH_FACTOR = 2  # tuning also measures micro-batches up to this multiple of `max_micro_batch_tokens`
MIN_MICRO_BATCHES_PER_STAGE = 4  # limits the pipeline bubble

# What `suggest_settings` may change besides the micro-batch size, from the least change to the most.
SUGGESTED_OVERRIDES: tuple[dict[str, str | bool], ...] = (
    {},
    {"recompute": "auto"},
    {"recompute": "auto", "chunked_loss": True},
)


@dataclass(frozen=True)
class Planner:
    """Plans the memory of a job with `ranks` ranks in total on `nodes` nodes. Every size is in bytes per rank."""

    hardware: Hardware
    rank_count: int
    node_count: int = 1
    memory_samples: Sequence[MemorySample] = ()
    """The peaks and out-of-memory failures that the run has recorded."""

    @property
    def available_bytes(self) -> float:
        return self.hardware.get_memory_per_rank(self.rank_count // self.node_count)

    @property
    def _profile(self) -> DeviceProfile:
        return GPU_PROFILE if self.hardware.gpu_count else CPU_PROFILE

    def estimate_breakdown(self, recipe: Recipe) -> MemoryBreakdown:
        """Return the peak tensor memory by component."""
        return estimate_peak_memory(recipe, self.rank_count, on_gpu=self.hardware.gpu_count > 0)

    def estimate_tensor_bytes(self, recipe: Recipe) -> float:
        """Return the peak tensor memory, without a margin."""
        return sum(self.estimate_breakdown(recipe).values())

    def estimate_required_bytes(self, recipe: Recipe) -> float:
        """Return the tensor memory with a margin for fragmentation and libraries, or more if the run measured more."""
        profile = self._profile
        factor = profile.fragmentation_factor
        for sample in self._get_hardware_samples():
            if sample.measured_bytes is not None and sample.estimated_bytes > profile.library_bytes:
                factor = max(factor, sample.measured_bytes / sample.estimated_bytes)
        return self.estimate_tensor_bytes(recipe) * factor + profile.library_bytes

    def fits_in_memory(self, recipe: Recipe) -> bool:
        """Return whether the required memory is available, and the recipe is smaller than any that ran out of it."""
        if self.estimate_required_bytes(recipe) > self.available_bytes:
            return False
        failed_sizes = [
            sample.estimated_bytes for sample in self._get_hardware_samples() if sample.measured_bytes is None
        ]
        return round(self.estimate_tensor_bytes(recipe)) < min(failed_sizes, default=math.inf)

    def resolve_precision(self, recipe: Recipe) -> Recipe:
        """Resolve `precision=auto`, and raise `UserError` if the hardware does not support the precision."""
        if recipe.precision == "auto":
            recipe = recipe.with_values({"precision": "bf16" if self.hardware.native_bf16 else "fp32"})
        if recipe.precision == "fp8" and not self.hardware.supports_fp8:
            raise UserError(f"precision=fp8 is not supported on the {self.hardware.name}; use precision=bf16")
        return recipe

    def resolve_auto_settings(self, recipe: Recipe) -> Recipe:
        """Resolve `precision`, `recompute` and `micro_batch_size`. `layers` must be resolved already.

        The result is the fastest candidate that fits, or the smallest if none does.
        """
        recipe = self.resolve_precision(recipe)
        candidates = list(self._iterate_candidates(recipe))
        return next(filter(self.fits_in_memory, candidates), candidates[-1])

    def list_fitting_micro_batch_sizes(self, recipe: Recipe) -> list[int]:
        """Return, in descending order, each size worth timing that could replace that of the resolved `recipe`."""
        max_tokens = TUNED_MICRO_BATCH_FACTOR * self._profile.max_micro_batch_tokens
        sizes = self._list_micro_batch_sizes(recipe.with_values({"micro_batch_size": "auto"}), max_tokens)
        return [size for size in sizes if self.fits_in_memory(recipe.with_values({"micro_batch_size": size}))]

    def suggest_settings(self, recipe: Recipe) -> str:
        """Return a message that names the largest memory component, and the smallest change of settings that fits."""
        breakdown = self.estimate_breakdown(recipe)
        largest_component = max(breakdown, key=breakdown.__getitem__)
        cause = f"the largest part is the {largest_component}, with {format_bytes(breakdown[largest_component])}"
        tensor_bytes = self.estimate_tensor_bytes(recipe)
        for overrides in SUGGESTED_OVERRIDES:
            overrides = {"micro_batch_size": "auto", **overrides}
            candidate = self.resolve_auto_settings(recipe.with_values(overrides))
            if self.fits_in_memory(candidate) and self.estimate_tensor_bytes(candidate) < tensor_bytes:
                changed_keys = [key for key in overrides if getattr(candidate, key) != getattr(recipe, key)]
                changes = " ".join(f"{key}={getattr(candidate, key)}".lower() for key in changed_keys)
                return f"{cause}; {changes} fits"
        return f"{cause}; no micro-batch fits, so use more GPUs, expert_parallel or a shorter seq_length"

    def validate_memory(self, recipe: Recipe) -> None:
        """Raise `UserError` if the tensors alone exceed the available memory, and warn if only the margin does.

        A recipe is always accepted if one at least as large has already run on this hardware.
        """
        tensor_bytes = self.estimate_tensor_bytes(recipe)
        has_run = any(
            sample.measured_bytes is not None and sample.estimated_bytes >= round(tensor_bytes)
            for sample in self._get_hardware_samples()
        )
        if has_run or self.fits_in_memory(recipe):
            return
        limit = f"each rank has {format_bytes(self.available_bytes)} on the {self.hardware.name}"
        suggestion = self.suggest_settings(recipe)
        if tensor_bytes > self.available_bytes:
            raise UserError(f"the run's tensors need {format_bytes(tensor_bytes)}, but {limit}: {suggestion}")
        required_bytes = self.estimate_required_bytes(recipe)
        logger.warning(f"the run may need {format_bytes(required_bytes)}, but {limit}: {suggestion}")

    def _get_hardware_samples(self) -> list[MemorySample]:
        return [sample for sample in self.memory_samples if sample.hardware == self.hardware.name]

    def _iterate_candidates(self, recipe: Recipe) -> Iterator[Recipe]:
        """Yield each choice of the `auto` memory settings, fastest first. All have the same global batch size."""
        recompute_modes = ["none", "full"] if recipe.recompute == "auto" else [recipe.recompute]
        micro_batch_sizes = self._list_micro_batch_sizes(recipe, self._profile.max_micro_batch_tokens)
        for recompute in recompute_modes:
            for micro_batch_size in micro_batch_sizes:
                yield recipe.with_values({"recompute": recompute, "micro_batch_size": micro_batch_size})

    def _list_micro_batch_sizes(self, recipe: Recipe, max_tokens: int) -> list[int]:
        """Return the permitted sizes in descending order."""
        # Also for a fixed size, because `get_data_parallel_size` validates it.
        replica_batch_size = recipe.global_batch_size // recipe.get_data_parallel_size(self.rank_count)
        if recipe.micro_batch_size != "auto":
            return [recipe.micro_batch_size]
        max_size = min(replica_batch_size, max_tokens // recipe.seq_length)
        if recipe.pipeline_parallel > 1:
            max_size = min(max_size, replica_batch_size // (MIN_MICRO_BATCHES_PER_STAGE * recipe.pipeline_parallel))
        return [size for size in range(max(1, max_size), 0, -1) if replica_batch_size % size == 0]
