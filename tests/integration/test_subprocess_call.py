"""The exception type that a failed call raises in the parent process."""

import os

import pytest

from laoyao.utils.subprocess_call import CallError, CallOutOfMemoryError, call_in_subprocess

MODULE_SOURCE = """
from laoyao import errors

def raise_error(type_name):
    raise getattr(errors, type_name)("out of memory")
"""
LATE_WARNING_SOURCE = """
import os

exit_process = os._exit
os._exit = lambda status: (print("a late warning", flush=True), exit_process(status))
"""


@pytest.mark.parametrize(
    ("child_type_name", "expected_type"), [("OutOfMemoryError", CallOutOfMemoryError), ("UserError", CallError)]
)
def test_call_error_type_follows_the_exception_type_in_the_child(child_type_name, expected_type, tmp_path):
    (tmp_path / "failing_module.py").write_text(MODULE_SOURCE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with pytest.raises(CallError, match=f"{child_type_name}: out of memory") as exception_info:
        call_in_subprocess("failing_module:raise_error", environment, type_name=child_type_name)
    assert exception_info.type is expected_type


def test_cause_is_not_hidden_by_later_output(tmp_path):
    (tmp_path / "failing_module.py").write_text(MODULE_SOURCE + LATE_WARNING_SOURCE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    with pytest.raises(CallError, match="UserError: out of memory") as exception_info:
        call_in_subprocess("failing_module:raise_error", environment, type_name="UserError")
    assert exception_info.value.output.endswith("a late warning\n")
