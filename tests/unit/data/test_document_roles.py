"""Deduplication and the validation split."""

import json
import random

import numpy as np
import pytest
from helpers.shard_data import create_texts, read_shard_prefixes, read_texts, write_texts

from laoyao.config import Mix, load_recipe
from laoyao.data import deduplication
from laoyao.data.manifest import read_manifest
from laoyao.data.validation_set import pack_validation_split, read_validation_rows
from laoyao.run.directory import RunDirectory
from laoyao.train.validation_plan import ValidationPlan


@pytest.mark.parametrize("seed", range(4))
def test_first_occurrences_remain_in_order_of_call_and_path(seed, tokenize_raw, tmp_path, monkeypatch):
    monkeypatch.setattr(deduplication, "DOCUMENTS_PER_RANGE", 16)
    rng = random.Random(seed)
    expected = []
    duplicate_count = 0
    for root in ("z", "a"):
        for name in ("code/1", "code/2", "web/1"):
            texts = [f"text {rng.randrange(80)}" for _ in range(rng.randrange(1, 40))]
            write_texts(tmp_path / root / f"{name}.jsonl", texts)
            new_texts = [text for text in dict.fromkeys(texts) if text not in expected]
            expected += new_texts
            duplicate_count += len(texts) - len(new_texts)
        summary = tokenize_raw(tmp_path / root, max_seq_len=0)
        assert read_texts(tmp_path / "data") == expected
    assert sum(counts["duplicates"] for counts in summary["categories"].values()) == duplicate_count
    assert summary["skipped"] == {"duplicate": duplicate_count}


def test_duplicates_are_compared_as_whole_documents_when_the_index_splits_them(tokenize_raw, raw_directory):
    write_texts(raw_directory / "a.jsonl", ["aaaabbbb", "aaaacccc", "aaaabbbb"])
    summary = tokenize_raw(max_seq_len=4)
    assert (summary["documents"], summary["tokens"]) == (2, 18)


def test_duplicate_returns_without_its_input_when_the_original_is_removed(tokenize_raw, tmp_path, output_directory):
    original_path = write_texts(tmp_path / "first/web/a.jsonl", ["shared"])
    write_texts(tmp_path / "first/web/b.jsonl", ["other"])
    copy_path = write_texts(tmp_path / "second/web/c.jsonl", ["before", "shared", "after"])
    tokenize_raw(tmp_path / "first")
    tokenize_raw(tmp_path / "second")
    copy_path.unlink()
    original_path.unlink()
    assert tokenize_raw(tmp_path / "first")["pieces_made"] == 0
    assert read_texts(output_directory) == ["other", "before", "shared", "after"]


def test_switching_deduplication_gives_the_shards_of_a_new_directory(tokenize_raw, raw_directory, tmp_path):
    def list_prefixes(name):
        return json.loads((tmp_path / name / "manifest.json").read_text())["ok_prefixes"]

    write_texts(raw_directory / "a.jsonl", ["x", "y", "x"])
    for name, values in (("on", [True]), ("off", [False]), ("now_on", [False, True]), ("now_off", [True, False])):
        for value in values:
            tokenize_raw(data_directory=tmp_path / name, deduplicate=value, validation_split=value)
    assert list_prefixes("now_on") == list_prefixes("on") != list_prefixes("off") == list_prefixes("now_off")


def test_budget_counts_the_tokens_that_remain(tokenize_raw, raw_directory, output_directory):
    for index, text in enumerate(["aaaa", "aaaa", "aaaa", "bbbb", "cccc"]):
        write_texts(raw_directory / f"web/{index}.jsonl", [text])
    tokenize_raw(mix=Mix.from_dict({"total_tokens": 10, "categories": {"web": 1}}, ""))
    assert read_texts(output_directory) == ["aaaa", "bbbb"]


def test_document_beyond_a_budget_does_not_remove_its_copy(tokenize_raw, raw_directory, output_directory):
    for name, text in (("code/1", "aaaa"), ("code/2", "bbbb"), ("web/1", "bbbb")):
        write_texts(raw_directory / f"{name}.jsonl", [text])
    tokenize_raw()
    tokenize_raw(mix=Mix.from_dict({"total_tokens": 10, "categories": {"code": 1, "web": 1}}, ""))
    assert read_manifest(output_directory).category_tokens == {"code": 5, "web": 5}


@pytest.mark.parametrize("deduplicate", [True, False])
def test_validation_documents_are_never_trained_on(deduplicate, tokenize_raw, raw_directory, output_directory):
    texts = create_texts("web", 1600)
    write_texts(raw_directory / "web/a.jsonl", texts * 2)
    write_texts(raw_directory / "tiny/a.jsonl", create_texts("tiny", 999))
    summary = tokenize_raw(deduplicate=deduplicate)
    assert {name: counts["validation"] for name, counts in summary["categories"].items()} == {"tiny": 0, "web": 20}
    validation_texts = set(read_texts(output_directory, "validation_shards"))
    assert len(validation_texts) == 20
    assert set(texts) - set(read_texts(output_directory)) == validation_texts


def test_split_depends_on_the_documents_and_not_on_their_files(tokenize_raw, tmp_path):
    texts = create_texts("web", 1200)
    write_texts(tmp_path / "one/web/a.jsonl", texts)
    for index in range(5):
        write_texts(tmp_path / f"five/web/{index}.jsonl", texts[::-1][index::5])
    splits = []
    for name in ("one", "five"):
        tokenize_raw(tmp_path / name, tmp_path / f"{name}-data")
        splits.append(sorted(read_texts(tmp_path / f"{name}-data", "validation_shards")))
    assert splits[0] == splits[1]


def test_adding_an_input_changes_no_listed_shard(tokenize_raw, raw_directory, output_directory):
    write_texts(raw_directory / "web/b.jsonl", create_texts("web", 1000))
    tokenize_raw()
    prefixes = read_shard_prefixes(output_directory)
    write_texts(raw_directory / "web/a.jsonl", create_texts("web", 2500))
    assert tokenize_raw()["categories"]["web"]["validation"] == 25
    assert read_shard_prefixes(output_directory)[:1] == prefixes


def test_validation_has_every_category_however_few_batches_are_allowed(tokenize_raw, raw_directory, tmp_path):
    for category in "abcde":
        write_texts(raw_directory / f"{category}/1.jsonl", create_texts(category * 40, 1000))
    tokenize_raw()
    recipe = load_recipe("tiny").with_values(
        {"seq_length": 32, "eval_iters": 1, "global_batch_size": 1, "micro_batch_size": 1}
    )
    run = RunDirectory(tmp_path / "run")
    ValidationPlan(None, pack_validation_split(read_manifest(tmp_path / "data"), 0, recipe), []).write_files(run)
    rows = read_validation_rows(run, recipe, 0)
    assert rows.names == [f"split/{category}" for category in "abcde"]
    assert np.unique(rows.categories[:, 1:][rows.tokens[:, :-1] != 0]).tolist() == [0, 1, 2, 3, 4]
