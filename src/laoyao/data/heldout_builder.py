"""`laoyao heldout`: build the held-out set from public datasets, selecting items by a hash of their text."""

import hashlib
import re
import string
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import PositiveInt

from laoyao.config.schema import Schema, read_config
from laoyao.data.heldout import Item, serialize_items
from laoyao.data.hubs import Hub, list_files
from laoyao.errors import UserError
from laoyao.utils.logging import logger
from laoyao.utils.ownership import replace_files

CREDITS_HEADER = (
    "# Credits\n",
    "The authors of these sets wrote and labelled the items. Some licences are share-alike.\n",
)

DatasetRow = dict[str, Any]  # each dataset has a different schema
PromptAndCompletion = tuple[str, str]


def _format_multiple_choice(
    question: str, choices: Sequence[str], answer_index: int, *, is_chinese: bool = False
) -> PromptAndCompletion:
    choice_lines = [
        f"{label}. {' '.join(choice.split())}" for label, choice in zip(string.ascii_uppercase, choices, strict=False)
    ]
    answer_cue = "答案：" if is_chinese else "Answer:"
    separator = "" if is_chinese else " "
    prompt = "\n".join([question.strip(), *choice_lines, answer_cue])
    return prompt, separator + choice_lines[answer_index]


def _convert_arc(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    for row in rows:
        question = row["question"]
        choices = row["choices"]
        answer_index = choices["label"].index(row["answerKey"])
        yield _format_multiple_choice(question, choices["text"], answer_index)


def _convert_agieval(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    """An AGIEval query ends with a one-line list of choices and an answer cue, which are both replaced."""
    for row in rows:
        if len(row["gold"]) != 1:
            continue
        query = row["query"]
        question = re.sub(r"(?s)(.*)(Answer Choices:|选项：).*", r"\1", query).removeprefix("问题：")
        question = re.sub(r"(?<=\S)Q: ", "\n", question)  # separates a passage from its question
        choices = [re.sub(r"^\([A-Z]\)", "", choice) for choice in row["choices"]]
        yield _format_multiple_choice(question, choices, row["gold"][0], is_chinese="选项：" in query)


def _convert_humaneval(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    for row in rows:
        yield row["prompt"], row["canonical_solution"]


def _convert_mbpp(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    for row in rows:
        yield f"# {row['text']}\n", row["code"]


def _convert_gsm8k(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    for row in rows:
        yield f"Question: {row['question']}\nAnswer:", " " + row["answer"]


def _convert_oasst_chinese(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    """Yield each assistant reply whose ancestors, up to the root of the conversation, are all Chinese messages."""
    messages = {row["message_id"]: row for row in rows if row["lang"] == "zh" and not row["deleted"]}
    for reply in messages.values():
        ancestor_turns: list[str] = []
        parent_id = reply["parent_id"]
        while parent_id in messages and len(ancestor_turns) < len(messages):  # the bound guards against a cycle
            parent = messages[parent_id]
            speaker = "用户：" if parent["role"] == "prompter" else "助手："
            ancestor_turns.append(speaker + parent["text"])
            parent_id = parent["parent_id"]
        if reply["role"] == "assistant" and ancestor_turns and parent_id is None:
            yield "\n".join([*reversed(ancestor_turns), "助手："]), reply["text"]


def _convert_ultrachat(rows: Sequence[DatasetRow]) -> Iterator[PromptAndCompletion]:
    for row in rows:
        first_messages = row["messages"][:2]
        if [message["role"] for message in first_messages] == ["user", "assistant"]:
            request, reply = first_messages
            yield f"User: {request['content']}\nAssistant:", " " + reply["content"]


CONVERTERS_BY_LAYOUT: dict[str, Callable[[Sequence[DatasetRow]], Iterator[PromptAndCompletion]]] = {
    "arc": _convert_arc,
    "agieval": _convert_agieval,
    "humaneval": _convert_humaneval,
    "mbpp": _convert_mbpp,
    "gsm8k": _convert_gsm8k,
    "oasst_chinese": _convert_oasst_chinese,
    "ultrachat": _convert_ultrachat,
}


class HeldoutSource(Schema):
    """A public dataset that supplies items for one category."""

    category: str
    repo: str
    revision: str | None = None
    files: tuple[str, ...]
    layout: Literal["arc", "agieval", "humaneval", "mbpp", "gsm8k", "oasst_chinese", "ultrachat"]
    credit: str


class HeldoutConfig(Schema):
    """The contents of a TOML file in `dataset/val/sets`."""

    items_per_category: PositiveInt
    sources: tuple[HeldoutSource, ...]


def _read_source_items(source: HeldoutSource, paths: Sequence[Path]) -> Iterator[Item]:
    """Yield the items in the parquet files at `paths`. An item's id is its category and a hash of its text."""
    convert_rows = CONVERTERS_BY_LAYOUT[source.layout]
    try:
        rows = [row for path in paths for row in pq.read_table(path).to_pylist()]
        for raw_prompt, raw_completion in convert_rows(rows):
            prompt = raw_prompt.replace("\r\n", "\n")
            completion = raw_completion.replace("\r\n", "\n")
            if completion.strip():
                digest = hashlib.sha256(f"{prompt}\0{completion}".encode()).hexdigest()[:12]
                yield Item(f"{source.category}-{digest}", source.category, prompt, completion)
    except (LookupError, TypeError, ValueError, AttributeError, pa.ArrowException) as error:
        raise UserError(
            f"the rows of {source.repo} do not match layout='{source.layout}' ({error!r}); "
            "correct the source's 'layout' or 'files'"
        ) from None


def build_heldout(config_name: str, output_directory: Path, hub: Hub) -> dict[str, int]:
    """Write the held-out set and its credits to `output_directory`, and return each category's item count."""
    config = HeldoutConfig.from_dict(read_config("held-out", config_name), config_name)
    items_by_category: dict[str, dict[str, Item]] = {}
    credit_lines = list(CREDITS_HEADER)
    for source in config.sources:
        logger.info(f"Reading {source.repo}")
        remote_files = list_files(hub, source.repo, source.revision, source.files)
        local_paths = [file.download_to(None) for file in remote_files]
        items_by_id = items_by_category.setdefault(source.category, {})
        for item in _read_source_items(source, local_paths):
            items_by_id[item.id] = item
        credit_lines.append(f"- {source.category}: {source.credit}, from `{source.repo}`")
        for file, local_path in zip(remote_files, local_paths, strict=True):
            credit_lines.append(f"  - `{file.path}`, sha256 {hashlib.sha256(local_path.read_bytes()).hexdigest()}")

    selected_items = []
    for category, items_by_id in items_by_category.items():
        if len(items_by_id) < config.items_per_category:
            raise UserError(
                f"items_per_category={config.items_per_category} exceeds the {len(items_by_id)} usable items of "
                f"category '{category}'; lower it or add a source"
            )
        # Ids are content hashes, so sorting them gives a pseudorandom sample that is independent of row order.
        selected_ids = sorted(items_by_id)[: config.items_per_category]
        selected_items += [items_by_id[item_id] for item_id in selected_ids]
    credits_text = "\n".join(credit_lines) + "\n"
    replace_files(output_directory, serialize_items(selected_items) | {"CREDITS.md": credits_text.encode()})
    return dict.fromkeys(items_by_category, config.items_per_category)
