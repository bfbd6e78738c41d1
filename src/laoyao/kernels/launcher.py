"""Launches each kernel with the run's tile configuration, or times every candidate configuration.

`triton.autotune` would select again in each process. Tile sizes determine the order of summation, so a resumed run
could then round differently.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from laoyao.config.tiles import DEFAULT_TILES, TILE_CANDIDATES, TileConfig, TileConfigs, TiledKernel

GPU_REPETITIONS = 3

type TileTimings = dict[TiledKernel, dict[TileConfig, float]]
"""The total seconds of each candidate. A candidate that exceeds the GPU's resources has an infinite time."""

_active_tiles = dict(DEFAULT_TILES)
_timings: TileTimings | None = None


def set_tiles(tiles: TileConfigs) -> None:
    """Use `tiles` for all later launches in this process, and the default for each kernel that it omits."""
    _active_tiles.update(DEFAULT_TILES | tiles)


@contextmanager
def record_tile_timings() -> Iterator[TileTimings]:
    """Time every candidate at each launch in the block.

    The results computed in the block are invalid, because repeating a kernel that works in place changes its output.
    """
    global _timings
    _timings = defaultdict(lambda: defaultdict(float))
    try:
        yield _timings
    finally:
        _timings = None


def launch_kernel[Result](kernel: TiledKernel, launch: Callable[[TileConfig], Result]) -> Result:
    """Call `launch`, which runs `kernel` with the configuration that it receives, and return its result."""
    if _timings is None:
        return launch(_active_tiles[kernel])
    timings = _timings[kernel]
    for config in TILE_CANDIDATES[kernel]:
        timings[config] += _time_launch(launch, config)
    return launch(min(timings, key=timings.__getitem__))


def _time_launch(launch: Callable[[TileConfig], object], config: TileConfig) -> float:
    from triton.runtime.errors import OutOfResources

    start_time = time.perf_counter()
    try:
        launch(config)
    except OutOfResources:
        return math.inf
    if not torch.cuda.is_available():  # the interpreter compiles nothing, so it needs no warm-up
        return time.perf_counter() - start_time

    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(GPU_REPETITIONS):
        launch(config)
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / GPU_REPETITIONS
