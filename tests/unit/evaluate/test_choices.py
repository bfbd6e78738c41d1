import pytest
from helpers.support import SHARED, needs_shared

from laoyao.data.heldout import ITEMS_FILE, read_items
from laoyao.evaluate.choices import find_choices


@pytest.mark.parametrize(
    ("prompt", "completion", "expected_continuations"),
    [
        ("Q\nA. v\nB. w\nC. x\nD. y\nE. z\nAnswer:", " E. z", [" A. v", " B. w", " C. x", " D. y", " E. z"]),
        ("Who was A. Lincoln?\nA. x\nB. y\nAnswer:", " A", [" A", " B"]),
        ("A. Lincoln was who?\nA. x\nB. y\nAnswer:", " A. x", [" A. x", " B. y"]),
        ("C. Darwin was who?\nA. x\nB. y\nAnswer:", " B.", [" A.", " B."]),
        ("Q (A) x (B) y\nAnswer:", " (B) y", [" (A) x", " (B) y"]),
        ("问\nA．甲\nB．乙\n答案：", "B．乙", ["A．甲", "B．乙"]),
        ("问\nA、甲\nB、乙\n答案：", "A", ["A", "B"]),
        ("Q\nC. z\nA. x\nB. y\nAnswer:", " C. z", [" A. x", " B. y", " C. z"]),
        ("Q\nA. vitamin B.\nB. y\nA:", " A. vitamin B. It is good.", [" A. vitamin B.", " B. y"]),
        ("Q\r\na) x\r\nb) y\r\nAnswer:", " b) y", [" a) x", " b) y"]),
    ],
)
def test_choices_are_formatted_like_the_completion(prompt, completion, expected_continuations):
    choices = find_choices(prompt, completion)
    assert choices.continuations == expected_continuations
    assert completion.startswith(choices.continuations[choices.gold])


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        ("Q\nA. x\nB. y\nAnswer:", " A good idea is x"),
        ("Q\nA. x\nB. y\nAnswer:", " Both"),
        ("Q\nA. x\nB. y\nAnswer:", " C."),
        ("Who was A. Lincoln?", " A. Lincoln was a president"),
    ],
)
def test_completion_without_a_listed_label_is_not_multiple_choice(prompt, completion):
    assert find_choices(prompt, completion) is None


@needs_shared
def test_shared_heldout_set_has_1201_multiple_choice_items():
    items = read_items(SHARED / ITEMS_FILE)
    multiple_choice_items = [item for item in items if find_choices(item.prompt, item.completion) is not None]
    assert len(items) == 2800
    assert len(multiple_choice_items) == 1201
