"""Which documents a held-out set removes, and what is reported."""

import html
import json
import random
import re
import string
import textwrap

import pytest
from helpers.shard_data import create_texts, read_texts, write_texts
from helpers.support import SHARED, needs_shared, run_cli_error, run_cli_json, write_jsonl

from laoyao.data import decontamination, item_signatures
from laoyao.data.decontamination import NgramDetector
from laoyao.data.heldout import DEFAULT_DIRECTORY, ITEMS_FILE, Item, read_items
from laoyao.data.manifest import read_manifest
from laoyao.errors import UserError
from laoyao.train.validation_plan import describe_unchecked_data

QUESTION = "A gardener plants 14 rows of Zoë's tulips, with 9 bulbs in each row. How many bulbs does he plant?"
CHINESE_QUESTION = "某同学在实验室里用显微镜观察洋葱表皮细胞，他最先应当调节哪一个部件？"
ITEMS = [
    Item("maths", "math", f"Question: {QUESTION}\nAnswer:", " 126"),
    Item("chinese", "exam", f"{CHINESE_QUESTION}\nA. 目镜\nB. 反光镜\n答案：", "B. 反光镜"),
    Item("short", "science", "Which is a metal?\nA. granite\nB. copper\nC. rubber\nD. cotton\nAnswer:", " B. copper"),
    Item("word", "all", "", " and \n"),
]
LAYOUTS = {
    "wrapped": lambda question, choices: "Quiz\r\n" + textwrap.fill(question, 30) + " ".join(choices),
    "html": lambda question, choices: (
        "<p class='q'>" + "<br>".join(textwrap.wrap(html.escape(question), 50)) + "<li>".join(["", *choices])
    ),
    "numbered": lambda question, choices: (
        re.sub(r"[^\w\s]", " ", question).upper() + "".join(f"\n{n}) {text}" for n, text in enumerate(choices, 1))
    ),
    "json": lambda question, choices: json.dumps([question, choices]),
}


def write_items(path, items):
    return write_jsonl(path, [vars(item) for item in items])


def split_prompt(item):
    prompt = re.sub(r"\n(Answer:|答案：)$", "", item.prompt).removeprefix("Question: ")
    question, *choices = re.split(r"\n[A-E]\. ", prompt)
    return question, choices


def create_sentence(seed, word_count=14):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=5)) for _ in range(word_count))


@pytest.fixture(scope="module")
def detector():
    return NgramDetector(ITEMS)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", range(8))
def test_item_is_found_in_any_layout_and_at_any_offset(layout, padding, detector):
    documents = ["x" * padding + " " + LAYOUTS[layout](*split_prompt(item)) for item in ITEMS[:3]]
    assert detector.find_items(documents) == {0: [0], 1: [1], 2: [2]}


def test_width_accents_and_spacing_do_not_matter(detector):
    full_width_question = "".join(chr(ord(c) + 0xFEE0) if "!" <= c <= "~" else c for c in QUESTION.replace("ë", "e"))
    assert detector.find_items([full_width_question, " ".join(CHINESE_QUESTION)]) == {0: [0], 1: [1]}


def test_inserted_line_numbers_do_not_hide_an_item(detector):
    document = "\n".join(f"{number} {line}" for number, line in enumerate(textwrap.wrap(QUESTION, 55), 98))
    assert detector.find_items([document]) == {0: [0]}


def test_short_items_and_fragments_match_nothing(detector):
    assert detector.unidentifiable_indices == [3]
    assert (
        detector.find_items(["bread and butter", "Which is a metal? Iron.", "How many bulbs does he plant?", ""]) == {}
    )
    assert NgramDetector(ITEMS[3:]).find_items([create_sentence(0)]) == {}


def test_shared_template_is_neither_sufficient_nor_necessary():
    template = "You are a careful tutor. Read the problem that follows, think step by step, and then state the result. "
    questions = [create_sentence(seed) for seed in range(3)]
    detector = NgramDetector([Item(str(n), "all", template + text, " 1") for n, text in enumerate(questions)])
    assert detector.boilerplate_ngram_count > 0
    assert detector.find_items([template + create_sentence(9), questions[1]]) == {1: [1]}


def test_item_is_found_across_the_windows_of_a_long_document(detector, monkeypatch):
    monkeypatch.setattr(decontamination, "WINDOW_CHARACTERS", 1000)
    assert detector.find_items(["filler", "." * 2950 + QUESTION + "." * 3000]) == {1: [0]}


def test_set_beyond_the_index_limit_is_truncated_and_then_rejected(monkeypatch):
    items = [Item(str(seed), "all", "", create_sentence(seed, 100)) for seed in range(10)]
    monkeypatch.setattr(item_signatures, "MAX_INDEXED_BYTES", 2000)
    assert NgramDetector(items).find_items([items[4].text]) == {0: [4]}
    monkeypatch.setattr(item_signatures, "MAX_INDEXED_BYTES", 100)
    with pytest.raises(UserError, match="--decontamination exact"):
        NgramDetector(items)


@needs_shared
def test_real_exam_questions_are_found_in_every_layout():
    items = read_items(SHARED / ITEMS_FILE)
    detector = NgramDetector(items)
    exam_items = [item for item in items if item.category in ("math", "logic", "science_reasoning", "chinese_exam")]
    for render in LAYOUTS.values():
        assert len(detector.find_items([render(*split_prompt(item)) for item in exam_items])) >= 0.98 * len(exam_items)
    assert len(detector.find_items([item.text for item in items])) == len(items)


def test_removals_are_reported_and_inspect_finds_the_same(tokenize_raw, raw_directory, tmp_path, capsys):
    heldout_path = write_items(tmp_path / "heldout.jsonl", ITEMS)
    input_path = write_texts(raw_directory / "web/a.jsonl", ["clean", QUESTION, QUESTION.upper(), CHINESE_QUESTION])
    summary = tokenize_raw(heldout=heldout_path)
    assert summary["categories"]["web"]["heldout"] == 3
    assert summary["contamination"]["items"] == {"maths": 2, "chinese": 1}
    assert summary["contamination"]["sources"] == {str(input_path): 3}
    assert summary["contamination"]["unidentifiable_items"] == ["word"]
    assert read_texts(tmp_path / "data") == ["clean"]

    # Without its manifest, the directory looks like another tool's. Its documents are split in the index.
    tokenize_raw(data_directory=tmp_path / "unchecked", heldout=False, max_seq_len=16)
    options = ["--heldout", heldout_path, "--tokenizer", tmp_path / "data/tokenizer"]
    report = run_cli_json(capsys, "inspect", tmp_path / "unchecked/web", *options)
    assert report["contamination"]["items"] == {"maths": 2, "chinese": 1}
    assert "pass --tokenizer" in run_cli_error("inspect", tmp_path / "unchecked/web", *options[:2])


def test_implausible_removal_stops_until_it_is_allowed(tokenize_raw, raw_directory, output_directory, tmp_path):
    licence = create_sentence(0)
    heldout_path = write_texts(tmp_path / "heldout.jsonl", [licence])
    write_texts(raw_directory / "code/a.jsonl", create_texts("code", 899) + create_texts(licence, 101))
    with pytest.raises(UserError, match=r"101 of the 1,000 documents of category 'code'.*'line-1' alone matches 101"):
        tokenize_raw(heldout=heldout_path)
    assert not (output_directory / "manifest.json").exists()
    summary = tokenize_raw(allow_removals=True)
    assert summary["skipped"] == {"heldout": 101}
    assert summary["pieces_made"] == 0


def test_default_set_applies_only_to_a_new_directory(tokenize_raw, raw_directory, tmp_path, monkeypatch):
    write_texts(raw_directory / "a.jsonl", ["clean", QUESTION])
    monkeypatch.chdir(tmp_path)
    tokenize_raw(heldout=False)
    write_items(DEFAULT_DIRECTORY / ITEMS_FILE, ITEMS)
    assert tokenize_raw()["documents"] == 2
    assert tokenize_raw(data_directory=tmp_path / "new")["documents"] == 1


def test_training_warns_unless_the_data_was_checked(tokenize_raw, raw_directory, output_directory, tmp_path):
    def describe_check(items):
        return describe_unchecked_data(read_manifest(output_directory), write_items(tmp_path / "other.jsonl", items))

    write_texts(raw_directory / "a.jsonl", ["clean"])
    tokenize_raw(heldout=False)
    assert "was not checked against" in describe_check(ITEMS)
    tokenize_raw(heldout=write_items(tmp_path / "heldout.jsonl", ITEMS[:2]))
    assert describe_check(ITEMS[:2]) is None
    assert describe_check([Item("joined", "all", "", ITEMS[0].text)]) is None
    assert "was not checked against" in describe_check(ITEMS)
    tokenize_raw(decontamination="exact")
    assert "only for exact copies" in describe_check(ITEMS[:2])
