import json

import pytest
from helpers.shard_data import write_sequential_shard

from laoyao.data.manifest import read_manifest
from laoyao.errors import UserError


@pytest.mark.parametrize("token_count", ["NaN", "Infinity", "-1"])
def test_statistics_with_invalid_token_count_are_rejected(token_count, tmp_path):
    write_sequential_shard(tmp_path, "0", 0, 100)
    (tmp_path / "prefix_category_stats.json").write_text(f'{{"0": {{"a": 5, "b": {token_count}}}}}')
    with pytest.raises(UserError, match="must have the form"):
        read_manifest(tmp_path)


def test_statistics_that_are_not_an_object_are_rejected(tmp_path):
    write_sequential_shard(tmp_path, "0", 0, 100)
    (tmp_path / "prefix_category_stats.json").write_text("[1, 2]")
    with pytest.raises(UserError, match="must have the form"):
        read_manifest(tmp_path)


def test_stale_absolute_prefixes_resolve_in_the_moved_directory(tmp_path):
    for name, token_count in (("a/1", 1000), ("a/2", 99000), ("b/1", 10000)):
        write_sequential_shard(tmp_path, f"{name}_text_document", 0, token_count)
    statistics = {
        "/elsewhere/a/1_text_document": {"code": 5},
        "/elsewhere/b/1_text_document": {"math": 7, "code": 0},
    }
    (tmp_path / "manifest.json").write_text(json.dumps({"ok_prefixes": list(statistics)}))
    (tmp_path / "prefix_category_stats.json").write_text(json.dumps(statistics))
    assert read_manifest(tmp_path).category_tokens == {"code": 1000, "math": 10000}
