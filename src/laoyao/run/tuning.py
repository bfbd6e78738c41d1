"""The result of tuning, as run.json and the tuning cache store it."""

from enum import StrEnum
from typing import Self

from laoyao.config import Recipe
from laoyao.config.recipe import Kernel
from laoyao.config.schema import ConfigDict, Schema
from laoyao.config.tiles import TileConfigs


class Candidate(Schema):
    """The settings in which the trials of one tuning differ."""

    layers: str
    kernels: tuple[Kernel, ...]
    precision: str
    micro_batch_size: int
    recompute: str

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Return the settings of a recipe in which nothing is `auto`."""
        assert isinstance(recipe.micro_batch_size, int)
        return cls(
            layers=recipe.layers,
            kernels=recipe.kernels,
            precision=recipe.precision,
            micro_batch_size=recipe.micro_batch_size,
            recompute=recipe.recompute,
        )

    @property
    def backend_name(self) -> str:
        """The layers and the kernels, such as "torch + mlp + loss"."""
        return " + ".join([self.layers, *self.kernels])

    @property
    def backend_overrides(self) -> ConfigDict:
        """The recipe settings that select the layers and the kernels."""
        return {"layers": self.layers, "own_kernels": self.kernels}


class TrialState(StrEnum):
    """The outcome of a trial. Only a candidate that has passed can be selected."""

    PASSED = "passed"
    INCORRECT = "incorrect"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"
    SKIPPED = "skipped"


class Trial(Schema):
    """One candidate's parity check and timing. A measurement that was not reached is None."""

    candidate: Candidate
    state: TrialState
    cause: str | None = None
    """Why the candidate did not pass."""
    gradient_error: float | None = None
    """The largest relative L2 error of any gradient on any rank."""
    tokens_per_second: float | None = None
    """Of all ranks together."""
    mfu: float | None = None
    peak_memory: int | None = None
    """In bytes, on rank 0."""
    estimated_memory: int | None = None
    """The planner's estimate of `peak_memory`."""

    @property
    def speed(self) -> float:
        """`tokens_per_second`, or 0 unless the trial has passed."""
        return self.tokens_per_second or 0.0


class Tuning(Schema):
    """Every trial of one tuning, and what was selected."""

    hardware: str
    rank_count: int
    versions: dict[str, str]
    seconds: float
    trials: tuple[Trial, ...]
    selected: Candidate
    tiles: TileConfigs
