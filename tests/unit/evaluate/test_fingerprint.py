import os
from pathlib import Path

from laoyao.data.heldout import Item
from laoyao.evaluate.fingerprint import EvaluationConfig, compute_fingerprints

MODIFICATION_TIME = 1_700_000_000


def test_fingerprints_equal_those_that_earlier_releases_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    for path in (Path("model/config.json"), Path("model/summary.json")):
        path.write_text("{}")
        os.utime(path, (MODIFICATION_TIME, MODIFICATION_TIME))
    config = EvaluationConfig("model", "cpu", "bfloat16", 128, "tokenizer", trust_remote_code=True)
    items = [Item("1", "math", "1 + 1 =", " 二")]
    fingerprints = compute_fingerprints(config, items, ignored_files=["summary.json"])
    assert fingerprints == {1: "786918715eb19310", 2: "aff03faf3d433f39"}
