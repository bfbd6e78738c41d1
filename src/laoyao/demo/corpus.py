"""Generate the demo's corpus, held-out items and tokenizer from Python's standard library and from templates.

All generators share one seeded RNG, so the output depends on the order of their calls.
"""

import ast
import json
import random
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import ByteLevelBPETokenizer

from laoyao.data.heldout import Item, serialize_items
from laoyao.utils.ownership import replace_files

EOS_TOKEN = "<|endoftext|>"
VOCAB_SIZE = 2048
DOCUMENTS_PER_GENERATOR = 1500
STDLIB_MODULE_COUNT = 80

ENGLISH_NAMES = ["Ann", "Ben", "Chen", "Dana", "Eli", "Fay", "Gus", "Hana"]
CHINESE_NAMES = ["小明", "小红", "老王", "小李", "阿华"]
OBJECTS = ["apples", "books", "coins", "pencils", "shells", "stamps"]
FOODS = ["饺子", "面条", "米饭", "包子", "豆腐"]
TRAITS = {"bird": "feathers", "fish": "scales", "cat": "fur", "turtle": "a shell", "tree": "bark", "bee": "a sting"}
CAPITALS = {"中国": "北京", "日本": "东京", "法国": "巴黎", "英国": "伦敦", "埃及": "开罗", "泰国": "曼谷"}


class Example(NamedTuple):
    """A generated text, divided into a prompt and its completion."""

    prompt: str
    completion: str


def _create_multiple_choice(
    rng: random.Random, question: str, answer: str, options: Sequence[str], answer_cue: str = "Answer: "
) -> Example:
    """Return a question with three choices: `answer` and two other `options`."""
    choices = rng.sample([option for option in options if option != answer], 2)
    answer_index = rng.randrange(3)
    choices.insert(answer_index, answer)
    choice_lines = [f"{label}. {choice}" for label, choice in zip("ABC", choices, strict=True)]
    return Example("\n".join([question, *choice_lines, answer_cue]), choice_lines[answer_index])


def _generate_science_question(rng: random.Random) -> Example:
    organism = rng.choice(list(TRAITS))
    name = rng.choice(ENGLISH_NAMES)
    return _create_multiple_choice(
        rng,
        question=f"{name} studies a {organism}. Which is true?",
        answer=f"A {organism} has {TRAITS[organism]}.",
        options=[f"A {organism} has {trait}." for trait in TRAITS.values()],
    )


def _generate_logic_question(rng: random.Random) -> Example:
    names = rng.sample(ENGLISH_NAMES, 3)
    tallest, middle, shortest = names
    question = f"{tallest} is taller than {middle}. {middle} is taller than {shortest}. Who is tallest?"
    return _create_multiple_choice(rng, question, answer=tallest, options=names)


def _generate_math_question(rng: random.Random) -> Example:
    name = rng.choice(ENGLISH_NAMES)
    objects = rng.choice(OBJECTS)
    initial_count = rng.randint(2, 9)
    added_count = rng.randint(2, 9)
    total = initial_count + added_count
    question = f"{name} has {initial_count} {objects} and finds {added_count} more. How many are there now?"
    return Example(
        prompt=f"Question: {question}\nAnswer:",
        completion=f" {initial_count} + {added_count} = {total}, so there are {total} {objects}.",
    )


def _generate_chinese_question(rng: random.Random) -> Example:
    country = rng.choice(list(CAPITALS))
    name = rng.choice(CHINESE_NAMES)
    return _create_multiple_choice(
        rng,
        question=f"{name}问：哪句话是对的？",
        answer=f"{country}的首都是{CAPITALS[country]}。",
        options=[f"{country}的首都是{city}。" for city in CAPITALS.values()],
        answer_cue="答案：",
    )


def _generate_chinese_dialogue(rng: random.Random) -> Example:
    name = rng.choice(CHINESE_NAMES)
    food = rng.choice(FOODS)
    day = rng.randint(1, 30)
    hour = rng.randint(1, 12)
    return Example(
        prompt=f"用户：{name}想在{day}号{hour}点吃{food}，可以吗？\n助手：",
        completion=f"可以，我会给{name}准备{food}。",
    )


def _generate_english_dialogue(rng: random.Random) -> Example:
    name = rng.choice(ENGLISH_NAMES)
    objects = rng.choice(OBJECTS)
    count = rng.randint(2, 99)
    return Example(
        prompt=f"User: Please send {count} {objects} to {name}.\nAssistant:",
        completion=f" Of course. The {objects} are on their way.",
    )


class ExampleGenerator(NamedTuple):
    """A template, and the categories that its examples have in the held-out set and in the training corpus."""

    generate_example: Callable[[random.Random], Example]
    heldout_category: str
    corpus_category: str


GENERATORS = (
    ExampleGenerator(_generate_science_question, "science_reasoning", "science"),
    ExampleGenerator(_generate_logic_question, "logic", "logic"),
    ExampleGenerator(_generate_math_question, "math", "math"),
    ExampleGenerator(_generate_chinese_question, "chinese_exam", "chinese_clean"),
    ExampleGenerator(_generate_chinese_dialogue, "chinese_dialogue", "chinese_clean"),
    ExampleGenerator(_generate_english_dialogue, "english_dialogue", "english_web"),
)


def _read_standard_library() -> tuple[list[str], list[str]]:
    """Return the source code and the non-empty docstrings of functions in Python's standard library."""
    function_sources = []
    docstrings = []
    module_paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for path in module_paths[:STDLIB_MODULE_COUNT]:
        module_source = path.read_text("utf-8", "replace")
        lines = module_source.split("\n")
        for node in ast.walk(ast.parse(module_source)):
            if isinstance(node, ast.FunctionDef):
                function_sources.append("\n".join(lines[node.lineno - 1 : node.end_lineno]))
                docstring = ast.get_docstring(node)
                if docstring:
                    docstrings.append(docstring)
    return function_sources, docstrings


def _sample_code_examples(rng: random.Random, function_sources: Sequence[str], count: int) -> list[Example]:
    """Select `count` short functions. The first line of each is the prompt."""
    short_sources = [source for source in function_sources if 100 < len(source) < 250 and "\n" in source]
    examples = []
    for source in rng.sample(short_sources, count):
        first_line, _, body = source.partition("\n")
        examples.append(Example(first_line + "\n", body))
    return examples


def _train_tokenizer(directory: Path, texts: list[str]) -> None:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCAB_SIZE, show_progress=False, special_tokens=[EOS_TOKEN])
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS_TOKEN}))


def write_inputs(directory: Path, items_per_category: int = 20) -> None:
    """Write `heldout/`, `corpus/` and `tokenizer/` in `directory`. The last file written is tokenizer_config.json."""
    rng = random.Random(0)
    function_sources, docstrings = _read_standard_library()
    corpus = {"english_web": docstrings, "english_edu": list(topics.values()), "code": function_sources}
    heldout_examples = {"code": _sample_code_examples(rng, function_sources, items_per_category)}
    for generate_example, heldout_category, corpus_category in GENERATORS:
        training_examples = [generate_example(rng) for _ in range(DOCUMENTS_PER_GENERATOR)]
        corpus.setdefault(corpus_category, []).extend(prompt + completion for prompt, completion in training_examples)
        heldout_examples[heldout_category] = [generate_example(rng) for _ in range(items_per_category)]

    items = [
        Item(f"{category}-{index}", category, example.prompt, example.completion)
        for category, examples in heldout_examples.items()
        for index, example in enumerate(examples)
    ]
    replace_files(directory / "heldout", serialize_items(items))
    for category, texts in corpus.items():
        rng.shuffle(texts)
        category_directory = directory / "corpus" / category
        category_directory.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"text": texts}), category_directory / "part-0.parquet")
    _train_tokenizer(directory / "tokenizer", [text for texts in corpus.values() for text in texts])
