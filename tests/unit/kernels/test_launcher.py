import pytest

from laoyao.config.tiles import DEFAULT_TILES, TILE_CANDIDATES, TileConfig, TiledKernel
from laoyao.kernels.launcher import launch_kernel, record_tile_timings, set_tiles

errors = pytest.importorskip("triton.runtime.errors")

KERNEL = TiledKernel.GROUPED_GEMM


def test_launch_uses_the_stored_tiles_even_if_they_are_no_longer_listed():
    stored_config = TileConfig(128, 64, 4, 2)
    set_tiles({KERNEL: stored_config})
    assert launch_kernel(KERNEL, lambda config: config) == stored_config
    set_tiles({})
    assert launch_kernel(KERNEL, lambda config: config) == DEFAULT_TILES[KERNEL]


def test_timing_rejects_candidates_that_exceed_the_shared_memory():
    fitting_config = TILE_CANDIDATES[KERNEL][-1]

    def launch(config):
        if config != fitting_config:
            raise errors.OutOfResources(2, 1, "shared memory")
        return config

    with record_tile_timings() as timings:
        assert launch_kernel(KERNEL, launch) == fitting_config
    assert min(timings[KERNEL], key=timings[KERNEL].get) == fitting_config
