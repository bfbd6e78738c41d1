"""What the processes of a benchmark or a tuning trial return to their parent, which does not import torch."""

from typing import NotRequired, TypedDict

from laoyao.config.schema import ConfigDict
from laoyao.config.tiles import TileConfigs


class Timing(TypedDict):
    """The measurements of one trainer. Only Megatron has the optional keys."""

    seconds: list[float]  # of each timed step
    tokens_per_step: int
    flops_per_token: float
    peak_memory: int  # bytes
    loss: float  # of the last timed step
    micro_batch_size: int
    layers: NotRequired[str]
    own_kernels: NotRequired[list[str]]
    attention_backend: NotRequired[str]
    mfu: NotRequired[float]
    counted_memory: NotRequired[float]  # the planner's estimate, in bytes
    matmul_flops: NotRequired[float]  # the FLOP/s of a large GEMM
    profile: NotRequired[ConfigDict]  # the fields of `Profile`


class TrialOutput(TypedDict):
    """The result of a tuning trial, which is the same on all ranks except for `timing`."""

    tiles: TileConfigs
    gradient_error: float | None  # None if parity was not checked
    parity_failure: str | None
    timing: Timing | None  # on rank 0, unless the parity check failed
