"""Prints the Triton kernels' relative errors against Megatron's local layers, as a JSON list by tile candidate.

The arguments are overrides of the `tiny` recipe. It is resolved as `laoyao train` would resolve it.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from laoyao.bridge import parity
from laoyao.config.tiles import TILE_CANDIDATES
from laoyao.kernels import launcher
from laoyao.train.prepare import TrainRequest, load_node_request

recipe = load_node_request(TrainRequest(Path("unused"), "tiny", sys.argv[1:]), 1).resolve_settings().recipe
results = []
for candidates in zip(*TILE_CANDIDATES.values(), strict=True):
    tiles = mock.MagicMock()  # records which kernels are launched
    tiles.__getitem__.side_effect = dict(zip(TILE_CANDIDATES, candidates, strict=True)).__getitem__
    launcher._active_tiles = tiles
    errors = parity.compare_with_local_layers(recipe.to_dict())
    launched_kernels = sorted({call.args[0] for call in tiles.__getitem__.call_args_list})
    results.append({"errors": errors, "kernels": launched_kernels})
print(json.dumps(results))
