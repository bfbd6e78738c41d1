"""No file, row, filter or category is dropped or merged without a message."""

import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers.shard_data import create_texts, read_texts, write_texts
from helpers.support import write_jsonl, write_parquet

from laoyao.config import Mix, load_mix
from laoyao.config.mix import normalize_category_name
from laoyao.data import input_splits, json_reader
from laoyao.data.manifest import read_manifest
from laoyao.errors import UserError

SCORED_ROWS = [{"text": "low", "score": 1}, {"text": "high", "score": 4}]


def create_mix(*sources, **fields):
    return Mix.from_dict({"categories": {"qa": {"share": 1, "sources": sources}}, **fields}, "")


def test_every_entry_that_is_not_read_is_named(tokenize_raw, raw_directory):
    write_texts(raw_directory / "web/a.jsonl", ["one"])
    write_texts(raw_directory / "web/.hidden.jsonl", ["hidden"])
    write_texts(raw_directory / "_temporary/0/a.jsonl", ["partial"])
    (raw_directory / "web/notes.txt").write_text("text")
    (raw_directory / "web/dataset_info.json").write_text('{\n "description": "a dataset"\n}')
    (raw_directory / "web/loop").symlink_to(raw_directory)
    (raw_directory / "web/same.jsonl").symlink_to("a.jsonl")
    (raw_directory / "web/gone.jsonl").symlink_to("nowhere")
    expected_names = {".hidden.jsonl", "_temporary", "notes.txt", "dataset_info.json", "loop", "same.jsonl"}
    for _ in range(2):  # the second call finds its own output inside the input
        summary = tokenize_raw(data_directory=raw_directory / "data")
        assert {path.rpartition("/")[2] for path in summary["ignored"]} == expected_names
        assert list(summary["failed"]) == [str(raw_directory / "web/gone.jsonl")]
        assert summary["documents"] == 1


@pytest.mark.parametrize(
    "line",
    [
        b'{"text": "half \\ud83d"}',
        b'{"text": "\xff"}',
        b'{"text":',
        b"[1]",
        b'{"text": 7}',
        b"[" * 200_000,
        b"x" * 2**19,
    ],
    ids=["surrogate", "encoding", "truncated", "array", "number", "nesting", "length"],
)
def test_invalid_row_costs_only_that_row(line, tokenize_raw, raw_directory, output_directory, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_LINE_BYTES", 2**18)
    monkeypatch.setattr(input_splits, "SPLIT_BYTES", 64 if len(line) < 100 else 2**20)
    texts = create_texts("row", 9)
    path = write_texts(raw_directory / "a.jsonl", texts)
    lines = path.read_bytes().splitlines()
    path.write_bytes(b"\n".join([*lines[:5], b"", line, *lines[5:]]))
    summary = tokenize_raw()
    assert summary["skipped"] == {"invalid": 1}
    assert summary["invalid_rows"][str(path)][0].startswith("line 7: ")
    assert read_texts(output_directory) == texts


def test_invalid_parquet_text_costs_only_that_row(tokenize_raw, raw_directory, output_directory):
    path = write_parquet(raw_directory / "a.parquet", text=pa.array([b"one", b"\xff", b"two"]).view(pa.string()))
    assert tokenize_raw()["invalid_rows"][str(path)][0].startswith("row 2: ")
    assert read_texts(output_directory) == ["one", "two"]


@pytest.mark.parametrize(("row_count", "is_accepted"), [(1100, True), (1099, False)])
def test_file_fails_beyond_one_percent_of_invalid_rows(row_count, is_accepted, tokenize_raw, raw_directory):
    write_texts(raw_directory / "a.jsonl", [7] * 11 + create_texts("row", row_count - 11))
    write_texts(raw_directory / "b.jsonl", ["one"])
    assert (tokenize_raw()["failed"] == {}) == is_accepted


def test_damaged_files_fail_with_their_cause(tokenize_raw, raw_directory):
    contents = write_texts(raw_directory / "valid.jsonl", create_texts("row", 500)).read_bytes()
    (raw_directory / "a.jsonl.xz").write_bytes(lzma.compress(contents)[:-30])
    (raw_directory / "b.jsonl.zst").write_bytes(pa.compress(contents, "zstd", asbytes=True)[:-30])
    (raw_directory / "c.jsonl.zst").write_bytes(contents)
    pq.write_table(pa.Table.from_arrays([pa.array(["a"])] * 2, ["text", "text"]), raw_directory / "d.parquet")
    (raw_directory / "e.json").write_text('[\n{"text": "a"},\n{"text": "b"}\n')
    failed = tokenize_raw()["failed"]
    assert "at line 4" in failed.pop(str(raw_directory / "e.json"))
    assert "occurs more than once" in failed.pop(str(raw_directory / "d.parquet"))
    assert [message.partition(":")[0] for message in failed.values()] == ["the compressed data is invalid"] * 3


def test_filter_applies_outside_the_download_layout_or_refuses(tokenize_raw, raw_directory, output_directory):
    write_jsonl(raw_directory / "english_edu/a.jsonl", SCORED_ROWS)
    unscored_path = write_texts(raw_directory / "english_edu/b.jsonl", ["no score"])
    labelled_path = write_jsonl(raw_directory / "c.jsonl", [{"text": "labelled", "category": "english_edu"}])
    failed = tokenize_raw(mix=load_mix())["failed"]
    assert "the mix filters category 'english_edu'" in failed[str(unscored_path)]
    assert "whose filters apply only to files" in failed[str(labelled_path)]
    assert read_texts(output_directory) == ["high"]


def test_each_file_gets_the_filters_of_the_source_that_names_it(tokenize_raw, raw_directory, output_directory):
    for name in ("plain", "scored", "unknown"):
        write_jsonl(raw_directory / f"qa/{name}.jsonl", SCORED_ROWS)
    mix = create_mix({"files": "plain*"}, {"files": "scored*", "at_least": {"score": 3}})
    assert (
        "no single source"
        in tokenize_raw(mix=mix, deduplicate=False)["failed"][str(raw_directory / "qa/unknown.jsonl")]
    )
    assert read_texts(output_directory) == ["low", "high", "high"]


@pytest.mark.parametrize(("weights", "expected"), [((None, None), "zzzzzz"), ((2, 1), "aazzzz"), ((1, 100), "aaaaaz")])
def test_sources_fill_the_budget_in_order_or_by_weight(
    weights, expected, tokenize_raw, raw_directory, output_directory
):
    for name in "az":
        for index in range(8):
            write_texts(raw_directory / f"qa/{name}{index}.jsonl", [f"{name}{index}"])
    sources = [{"files": f"{name}*", "weight": weight} for name, weight in zip("za", weights, strict=True)]
    tokenize_raw(mix=create_mix(*sources, total_tokens=18))
    assert "".join(text[0] for text in read_texts(output_directory)) == expected


def test_distinct_category_names_stay_distinct():
    names = ["C", "C++", "C#", "C*", "😀", "🎉", "कल", "काल", "किल", "x" * 70 + "1", "x" * 70 + "2"]
    normalized_names = [normalize_category_name(name) for name in names]
    assert len(set(normalized_names)) == len(names)
    assert [normalize_category_name(name) for name in normalized_names] == normalized_names
    assert normalize_category_name("category=C%2B%2B") == "c++"
    assert normalize_category_name("../English - Web") == "_english_web"
    with pytest.raises(UserError, match="name the same category"):
        Mix.from_dict({"categories": {"a-b": 1, "a b": 2}}, "")


def test_hive_category_counts_at_any_level(tokenize_raw, raw_directory, output_directory):
    table = pa.table({"text": ["a", "bb"], "lang": ["en", "en"], "category": ["C++", "C#"]})
    pq.write_to_dataset(table, raw_directory, partition_cols=["lang", "category"])
    tokenize_raw()
    assert read_manifest(output_directory).category_tokens == {"c#": 3, "c++": 2}
