"""Shards stay until `laoyao reclaim` deletes them, and files of the user's are never replaced."""

import shutil

import pytest
from helpers.shard_data import (
    TOKENIZE_ONLY,
    create_texts,
    read_all_files,
    read_shard_prefixes,
    read_texts,
    run_tokenize,
    write_texts,
    write_word_tokenizer,
)
from helpers.support import run_cli_json

from laoyao.data.manifest import read_manifest
from laoyao.data.run_registry import register_run
from laoyao.errors import UserError
from laoyao.run.directory import RunDirectory


def read_shard_files(data_directory):
    return {
        path: contents for path, contents in read_all_files(data_directory).items() if "_text_document" in path.name
    }


@pytest.mark.parametrize("options", [{}, TOKENIZE_ONLY], ids=["default", "tokenize only"])
def test_shards_stay_until_they_are_reclaimed(options, tokenize_raw, raw_directory, output_directory, capsys):
    texts = create_texts("web", 1100)
    write_texts(raw_directory / "web/a.jsonl", texts)
    write_texts(raw_directory / "web/b.jsonl", texts[:5])
    tokenize_raw(**options)
    original_files = read_shard_files(output_directory)
    tokenize_raw(max_seq_len=4)
    write_texts(raw_directory / "web/a.jsonl", [*texts, "more"])
    tokenize_raw(max_seq_len=0)
    assert original_files.items() <= read_shard_files(output_directory).items()

    files = read_all_files(output_directory)
    planned = run_cli_json(capsys, "reclaim", output_directory, "--dry-run")
    assert read_all_files(output_directory) == files
    assert run_cli_json(capsys, "reclaim", output_directory) == planned
    assert planned["bytes"] > 0
    assert {path.with_suffix("") for path in output_directory.glob("web/*")} == set(
        read_shard_prefixes(output_directory)
    )
    assert run_cli_json(capsys, "reclaim", output_directory)["shards"] == []

    # What remains is enough to repartition without the inputs.
    shutil.rmtree(raw_directory)
    assert tokenize_raw(deduplicate=False, validation_split=False)["pieces_made"] == 0
    assert read_texts(output_directory) == [*texts, "more", *texts[:5]]


def test_reclaim_keeps_used_changed_and_foreign_shards(tokenize_raw, raw_directory, output_directory, tmp_path, capsys):
    names = []
    for text in ("used", "changed", "current"):
        write_texts(raw_directory / "web/a.jsonl", [text])
        tokenize_raw()
        names.append(read_manifest(output_directory).shards[0].name)
    run = RunDirectory(tmp_path / "run")
    run.path.mkdir()
    run.record_file.touch()
    register_run(output_directory, run, names[:1])
    (output_directory / f"{names[1]}.bin").write_bytes(b"edited")
    (output_directory / "web/theirs_text_document.bin").write_bytes(b"theirs")
    files = read_shard_files(output_directory)
    report = run_cli_json(capsys, "reclaim", output_directory)
    assert report["kept"] == {names[0]: f"it is used by {run.path}", names[1]: "it has changed since it was written"}
    assert read_shard_files(output_directory) == files

    shutil.rmtree(run.path)
    assert run_cli_json(capsys, "reclaim", output_directory)["shards"] == names[:1]


@pytest.mark.parametrize("name", ["tokenizer/tokenizer.json", "tokenizer/chat_template.jinja", "manifest.json"])
def test_users_file_is_refused_before_any_write(name, tokenize_raw, raw_directory, output_directory):
    write_texts(raw_directory / "a.jsonl", ["one"])
    (output_directory / "tokenizer").mkdir(parents=True)
    (output_directory / name).write_text('{"mine": 1}')
    files = read_all_files(output_directory)
    with pytest.raises(UserError, match=name):
        tokenize_raw()
    assert read_all_files(output_directory) == files


def test_own_tokenizer_is_replaced_only_while_unchanged(tokenize_raw, raw_directory, output_directory, tmp_path):
    write_texts(raw_directory / "a.jsonl", ["w1"])
    tokenize_raw()
    assert run_tokenize(raw_directory, output_directory, write_word_tokenizer(tmp_path / "words", 5))["tokens"] == 2
    (output_directory / "tokenizer/tokenizer_config.json").write_text('{"edited": true}')
    with pytest.raises(UserError, match="no record of writing"):
        tokenize_raw()


def test_edited_manifest_is_kept_beside_the_new_one(tokenize_raw, raw_directory, output_directory):
    write_texts(raw_directory / "a.jsonl", ["one"])
    tokenize_raw()
    manifest_path = output_directory / "manifest.json"
    edited_text = manifest_path.read_text().replace("{", '{"note": "mine",', 1)
    manifest_path.write_text(edited_text)
    write_texts(raw_directory / "b.jsonl", ["two"])
    assert tokenize_raw()["documents"] == 2
    assert [path.read_text() for path in output_directory.glob("manifest.json.aside-*")] == [edited_text]
