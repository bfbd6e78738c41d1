"""Detection of multiple-choice items, and formatting of every choice in the style of the item's answer."""

import re
import string
from dataclasses import dataclass

# A letter in brackets, such as "(A)", or a letter with punctuation after it, such as "A.".
LABEL_REGEX = r"(?:[(（\[](?P<bracketed>[A-Za-z])[)）\]][.．、:：]?|(?P<bare>[A-Za-z])[.．、)）:：])"
LINE_START_LABEL_PATTERN = re.compile(rf"(?m)^[ \t]*{LABEL_REGEX}")
INLINE_LABEL_PATTERN = re.compile(rf"(?<![A-Za-z0-9(（\[]){LABEL_REGEX}")
ANSWER_PATTERN = re.compile(
    r"(?P<prefix>\s*[(（\[]?)(?P<label>[A-Za-z])(?P<suffix>[)）\]]?[.．、:：]?)(?P<separator>\s*)(?P<text>.*)", re.S
)
QUESTION_TERMINATORS = "?？:："


@dataclass(frozen=True)
class Choices:
    """The choices of a multiple-choice item, in alphabetical order."""

    labels: list[str]
    continuations: list[str]  # the text to score for each label
    gold: int  # the index of the correct choice


def _parse_choice_list(prompt: str, label_pattern: re.Pattern[str], alphabet: str) -> dict[str, str]:
    """Return the text of each choice by its label, or an empty dict if the prompt lists no choices.

    The choices are the prompt's last run of distinct labels that are, in any order, the first letters of `alphabet`.
    """
    choice_texts: dict[str, str] = {}
    candidate_texts: dict[str, str] = {}
    next_label_start = None
    for match in reversed(list(label_pattern.finditer(prompt))):
        label = match["bracketed"] or match["bare"]
        if label not in alphabet:
            continue
        if label in candidate_texts:
            break
        text = prompt[match.end() : next_label_start].strip()
        if choice_texts and match.start() == 0 and text[-1:] in QUESTION_TERMINATORS:
            break  # the question itself, such as "C. Darwin wrote what?"
        if next_label_start is None:
            if not text:
                continue  # the cue for the answer, such as "A:"
            text = text.partition("\n")[0].strip()  # the last choice ends with its line

        candidate_texts[label] = text
        next_label_start = match.start()
        if len(candidate_texts) >= 2 and set(candidate_texts) == set(alphabet[: len(candidate_texts)]):
            choice_texts = dict(sorted(candidate_texts.items()))
    return choice_texts


def _find_choice_texts(prompt: str, alphabet: str) -> dict[str, str]:
    # Labels at line starts have priority, so that "vitamin B." inside a choice is not parsed as a label.
    choice_texts = _parse_choice_list(prompt, LINE_START_LABEL_PATTERN, alphabet)
    return choice_texts or _parse_choice_list(prompt, INLINE_LABEL_PATTERN, alphabet)


def _starts_with_label(answer: re.Match[str], choice_text: str) -> bool:
    """Return whether the answer's first letter is a label. In "A good idea" and in "Both", it is not."""
    if answer["suffix"] or not answer["text"] or "\n" in answer["separator"]:
        return True
    return bool(answer["separator"]) and answer["text"].strip() == choice_text


def find_choices(prompt: str, completion: str) -> Choices | None:
    """Return the choices if `prompt` lists labelled choices and `completion` starts with one of the labels."""
    answer = ANSWER_PATTERN.fullmatch(completion)
    if answer is None:
        return None
    gold_label = answer["label"]
    alphabet = string.ascii_uppercase if gold_label.isupper() else string.ascii_lowercase
    choice_texts = _find_choice_texts(prompt, alphabet)
    if gold_label not in choice_texts:
        return None
    gold_text = choice_texts[gold_label]
    if not _starts_with_label(answer, gold_text):
        return None

    includes_choice_text = bool(gold_text) and answer["text"].startswith(gold_text)
    continuations = []
    for label, text in choice_texts.items():
        continuation = answer["prefix"] + label + answer["suffix"]
        if includes_choice_text:
            continuation += answer["separator"] + text
        continuations.append(continuation)
    labels = list(choice_texts)
    return Choices(labels, continuations, labels.index(gold_label))
