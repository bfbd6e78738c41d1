"""The tile sizes and launch options that tuning may select for each Triton kernel."""

from enum import StrEnum
from typing import NamedTuple

import pydantic


class TileConfig(NamedTuple):
    """The size of one program's tile, and Triton's launch options."""

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


class TiledKernel(StrEnum):
    """A Triton kernel that has a `TileConfig`. run.json stores these names."""

    CROSS_ENTROPY = "cross_entropy"
    GROUPED_GEMM = "grouped_gemm"
    WEIGHT_GRADIENT = "weight_gradient"
    SWIGLU_FORWARD = "swiglu_forward"
    SWIGLU_BACKWARD = "swiglu_backward"
    ATTENTION_FORWARD = "attention_forward"
    ATTENTION_GRAD_QUERY = "attention_grad_query"
    ATTENTION_GRAD_KEY_VALUE = "attention_grad_key_value"


type TileConfigs = dict[TiledKernel, TileConfig]

# The first candidate of each kernel is its default. The lists are short because each entry costs a compilation.
TILE_CANDIDATES = {
    # One token, and `block_n` logits at a time.
    TiledKernel.CROSS_ENTROPY: (TileConfig(1, 16384, 16, 3), TileConfig(1, 32768, 32, 3), TileConfig(1, 4096, 8, 3)),
    # A tile of the output. `block_m` is always `gemm_tiles.ROW_BLOCK_SIZE`, to which the experts' rows are padded.
    TiledKernel.GROUPED_GEMM: (TileConfig(128, 256, 8, 4), TileConfig(128, 256, 8, 3), TileConfig(128, 128, 4, 4)),
    TiledKernel.SWIGLU_FORWARD: (TileConfig(128, 128, 8, 4), TileConfig(128, 128, 8, 3), TileConfig(128, 64, 4, 4)),
    TiledKernel.SWIGLU_BACKWARD: (TileConfig(128, 128, 4, 3), TileConfig(128, 128, 8, 3), TileConfig(128, 256, 8, 3)),
    # A tile of the weights: output features by input features.
    TiledKernel.WEIGHT_GRADIENT: (TileConfig(128, 256, 8, 4), TileConfig(256, 128, 8, 4), TileConfig(128, 128, 4, 3)),
    # Queries by keys.
    TiledKernel.ATTENTION_FORWARD: (TileConfig(128, 64, 4, 3), TileConfig(128, 128, 8, 3), TileConfig(64, 64, 4, 3)),
    TiledKernel.ATTENTION_GRAD_QUERY: (TileConfig(128, 64, 8, 3), TileConfig(128, 64, 4, 3), TileConfig(64, 64, 4, 3)),
    TiledKernel.ATTENTION_GRAD_KEY_VALUE: (
        TileConfig(64, 64, 4, 3),
        TileConfig(64, 128, 8, 3),
        TileConfig(32, 64, 4, 4),
    ),
}
DEFAULT_TILES: TileConfigs = {kernel: candidates[0] for kernel, candidates in TILE_CANDIDATES.items()}


def parse_tiles(values: object) -> TileConfigs:
    """Convert tile configurations that another process has passed as JSON."""
    return pydantic.TypeAdapter(TileConfigs).validate_python(values)
