"""The mixture at the size of the full corpus, in a process with a low file descriptor limit."""

import json
import os
import sys

import numpy as np
from helpers.shard_data import write_sequential_shard
from helpers.support import run_process

from laoyao.data.indexed import write_index

TOKENS_PER_SHARD = 10**8
SAMPLING_PROGRAM = """
import pathlib, resource, sys
from laoyao.config import load_recipe
from laoyao.data.manifest import read_manifest
from laoyao.data.mixture import Mixture, plan_phases

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
manifest = read_manifest(pathlib.Path(sys.argv[1]))
phases = plan_phases((), manifest, load_recipe(), 0, resized=False)
mixture = Mixture(manifest, phases, seq_length=8192, seed=1)
positions = [step * 112 + offset for step in (0, 150000) for offset in range(1000)]
print(sum(manifest.category_tokens.values()), sum(len(mixture[position]) for position in positions))
"""


def test_mixture_of_2000_shards_and_200b_tokens_needs_no_index_and_few_descriptors(tmp_path):
    names = [f"{category}/{index}" for index in range(1000) for category in ("code", "math")]
    for name in names:
        write_sequential_shard(tmp_path, name, 0, 1)
        os.truncate(tmp_path / f"{name}.bin", 4 * TOKENS_PER_SHARD)  # a sparse file
        write_index(tmp_path / f"{name}.idx", np.array([TOKENS_PER_SHARD]), np.dtype("<i4"))
    (tmp_path / "manifest.json").write_text(json.dumps({"ok_prefixes": names}))
    corpus_tokens, sampled_tokens = run_process(sys.executable, "-c", SAMPLING_PROGRAM, tmp_path).stdout.split()
    assert int(corpus_tokens) == 200 * 10**9
    assert int(sampled_tokens) == 2000 * 8193
