"""A data directory follows its declared inputs and settings, whatever the calls that led to them."""

import shutil

import pytest
from helpers.shard_data import read_all_files, read_shard_prefixes, read_texts, run_tokenize, write_texts
from helpers.support import write_jsonl

from laoyao.config import Mix
from laoyao.data import directory_update
from laoyao.data.corpus import DOWNLOADED_MIX_FILE
from laoyao.data.indexed import IndexedShard
from laoyao.data.manifest import read_manifest
from laoyao.errors import UserError
from laoyao.utils.files import write_record

ITEM = "Which planet of the solar system has the largest number of known moons today?"


@pytest.fixture
def item_path(tmp_path):
    return write_texts(tmp_path / "items.jsonl", [ITEM])


def test_rerun_keeps_every_setting(tokenize_raw, raw_directory, output_directory, item_path):
    write_jsonl(raw_directory / "web/a.jsonl", [{"body": "one"}, {"body": ITEM}])
    mix = Mix.from_dict({"categories": {"web": 3, "code": 1}}, "")
    tokenize_raw(heldout=item_path, text_column="body", mix=mix, deduplicate=False, max_seq_len=50)
    item_path.unlink()
    write_record(raw_directory / DOWNLOADED_MIX_FILE, {"categories": {"web": 1}})
    write_jsonl(raw_directory / "web/b.jsonl", [{"body": "one"}, {"body": ITEM}, {"body": "x" * 60}])
    summary = run_tokenize(raw_directory, output_directory)
    assert (summary["pieces_made"], summary["documents"], summary["skipped"]) == (1, 3, {"heldout": 2})
    assert read_manifest(output_directory).mix == mix
    assert IndexedShard.from_prefix(read_shard_prefixes(output_directory)[1]).read_lengths().tolist() == [4, 50, 11]


def test_rerun_with_nothing_to_do_writes_nothing(tokenize_raw, raw_directory, item_path, monkeypatch):
    write_texts(raw_directory / "a.jsonl", ["one", "one", ITEM])
    expected = tokenize_raw(heldout=item_path) | {"pieces_made": 0}
    monkeypatch.delattr(directory_update, "DirectoryUpdate")
    assert tokenize_raw(heldout=item_path) == expected
    assert tokenize_raw() == expected


def test_new_setting_reaches_the_inputs_of_earlier_calls(tokenize_raw, tmp_path, output_directory, item_path):
    write_jsonl(tmp_path / "first/a.jsonl", [{"body": "one"}, {"body": ITEM}])
    write_texts(tmp_path / "second/b.jsonl", ["two"])
    tokenize_raw(tmp_path / "first", text_column="body", heldout=False)
    tokenize_raw(tmp_path / "second", heldout=item_path)
    assert read_texts(output_directory) == ["one", "two"]

    shutil.rmtree(tmp_path / "first")
    with pytest.raises(UserError, match=r"a\.jsonl no longer exists.*other settings"):
        tokenize_raw(tmp_path / "second", max_seq_len=2)
    assert read_texts(output_directory) == ["one", "two"]


@pytest.mark.parametrize("move", [shutil.move, shutil.copyfile], ids=["rename", "copy"])
@pytest.mark.parametrize("new_root", ["raw", "moved"])
def test_moved_input_counts_once(move, new_root, tokenize_raw, raw_directory, output_directory, tmp_path):
    old_path = write_texts(raw_directory / "web/a.jsonl", ["one"])
    tokenize_raw(deduplicate=False)
    (tmp_path / new_root / "web").mkdir(parents=True, exist_ok=True)
    move(old_path, tmp_path / new_root / "web/b.jsonl")
    old_path.unlink(missing_ok=True)
    assert tokenize_raw(tmp_path / new_root)["pieces_made"] == (move is shutil.copyfile)
    assert read_texts(output_directory) == ["one"]


def test_text_column_and_category_follow_the_file(tokenize_raw, raw_directory, output_directory, tmp_path):
    def write_row(path, text):
        return write_jsonl(path, [{"text": "wrong", "body": text}])

    write_row(raw_directory / "web/2024/a.jsonl", "one")
    tokenize_raw(text_column="body")
    tokenize_raw(raw_directory / "web")
    tokenize_raw(write_row(raw_directory / "web/2024/b.jsonl", "two"))
    moved_directory = raw_directory.rename(tmp_path / "moved")
    write_row(moved_directory / "web/c.jsonl", "three")
    assert list(tokenize_raw(moved_directory)["categories"]) == ["web"]
    assert read_texts(output_directory) == ["one", "two", "three"]


def test_remaining_metadata_file_does_not_unlist_deleted_inputs(tokenize_raw, raw_directory):
    input_path = write_texts(raw_directory / "web/a.jsonl", ["one"])
    (raw_directory / "web/dataset_info.json").write_text('{"description": "a dataset"}')
    tokenize_raw()
    input_path.unlink()
    assert tokenize_raw()["documents"] == 1


def test_input_that_left_is_unlisted_and_can_be_kept(tokenize_raw, raw_directory, output_directory, capfd):
    write_texts(raw_directory / "a.jsonl", ["one"])
    private_path = write_texts(raw_directory / "private.jsonl", ["secret"])
    tokenize_raw()
    private_path.unlink()
    tokenize_raw()
    assert f"{private_path} no longer exists" in capfd.readouterr().err
    assert read_texts(output_directory) == ["one"]
    tokenize_raw(missing="keep")
    tokenize_raw()
    assert read_texts(output_directory) == ["one", "secret"]


def test_deleting_all_raw_files_keeps_their_shards(tokenize_raw, raw_directory, output_directory):
    write_texts(raw_directory / "web/a.jsonl", ["one"])
    tokenize_raw()
    shutil.rmtree(raw_directory)
    assert tokenize_raw()["documents"] == 1
    write_texts(raw_directory / "web/b.jsonl", ["one", "two"])
    tokenize_raw()
    tokenize_raw()
    assert read_texts(output_directory) == ["one", "two"]
    tokenize_raw(missing="unlist")
    assert [prefix.name[0] for prefix in read_shard_prefixes(output_directory)] == ["b"]


def test_unmounted_disk_is_an_error_and_unlists_nothing(tokenize_raw, raw_directory, output_directory, tmp_path):
    write_texts(raw_directory / "code/a.jsonl", ["one"])
    write_texts(tmp_path / "disk/b.jsonl", ["two"])
    (raw_directory / "web").symlink_to(tmp_path / "disk")
    tokenize_raw()
    (tmp_path / "disk").rename(tmp_path / "unmounted")
    assert "a broken link" in tokenize_raw()["failed"][str(raw_directory / "web")]
    assert read_texts(output_directory) == ["one", "two"]


def test_concurrent_call_does_not_lose_the_other_input(tokenize_raw, tmp_path, output_directory, monkeypatch):
    write_texts(tmp_path / "first/a.jsonl", ["one"])
    write_texts(tmp_path / "second/b.jsonl", ["two"])
    create_report = directory_update.create_report

    def run_other_call_first(*arguments):
        monkeypatch.setattr(directory_update, "create_report", create_report)
        tokenize_raw(tmp_path / "second")
        return create_report(*arguments)

    monkeypatch.setattr(directory_update, "create_report", run_other_call_first)
    tokenize_raw(tmp_path / "first")
    assert read_texts(output_directory) == ["two", "one"]


def test_parts_give_the_manifest_of_one_call(tokenize_raw, raw_directory, output_directory, tmp_path):
    for index in range(9):
        write_texts(raw_directory / f"web/{index}.jsonl", [f"text {index}", "shared"])
    mix = Mix.from_dict({"total_tokens": 40, "categories": {"web": 1}}, "")
    for part in ("2/2", "1/2", "1/1"):
        tokenize_raw(mix=mix, part=part)
    tokenize_raw(data_directory=tmp_path / "expected", mix=mix)
    assert (output_directory / "manifest.json").read_text() == (tmp_path / "expected/manifest.json").read_text()


def test_extended_directory_starts_with_the_shards_and_leaves_the_original(tokenize_raw, tmp_path, output_directory):
    write_texts(tmp_path / "first/a.jsonl", ["one"])
    write_texts(tmp_path / "second/b.jsonl", ["one", "two"])
    tokenize_raw(tmp_path / "first")
    expected_files = read_all_files(output_directory)
    assert tokenize_raw(tmp_path / "second", tmp_path / "extended", extend_from=output_directory)["pieces_made"] == 1
    assert read_texts(tmp_path / "extended") == ["one", "two"]
    assert read_all_files(output_directory) == expected_files


def test_exclusive_call_refuses_other_inputs_and_settings(tokenize_raw, raw_directory, tmp_path, item_path):
    write_texts(raw_directory / "a.jsonl", ["one"])
    tokenize_raw(heldout=False, exclusive=True)
    assert tokenize_raw(exclusive=True)["documents"] == 1
    with pytest.raises(UserError, match="has another input"):
        tokenize_raw(write_texts(tmp_path / "b.jsonl", ["two"]), exclusive=True)
    with pytest.raises(UserError, match="another value of 'heldout'"):
        tokenize_raw(heldout=item_path, exclusive=True)
