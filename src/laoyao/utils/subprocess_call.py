"""Calling a function in a subprocess, which isolates its imports, its memory and its failures."""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from laoyao.errors import OutOfMemoryError, UserError
from laoyao.utils.processes import set_parent_death_signal, suspend_gc_for_imports

# The exit statuses of `main`, when the function raises an exception.
_EXIT_FAILURE = 1
_EXIT_OUT_OF_MEMORY = 3
_MAX_SUMMARY_LENGTH = 500


class CallError(UserError):
    """A child process failed or timed out. `output` is its standard output and standard error."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class CallOutOfMemoryError(CallError):
    """A called function ran out of memory, or a child process received SIGKILL, which the kernel's OOM killer sends."""


class CallTimeoutError(CallError):
    """A child process did not finish in time."""


class ChildProcess:
    """Starts `python -m module arguments` on construction, and kills it at the end of the `with` block.

    `name` identifies the process in error messages. With `environment=None`, it inherits this process's environment.
    """

    def __init__(self, name: str, module: str, arguments: Sequence[object], environment: dict[str, str] | None) -> None:
        self.name = name
        self._directory = tempfile.TemporaryDirectory()
        self._log_path = Path(self._directory.name) / "output.log"
        with self._log_path.open("wb") as log_file:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, arguments)],
                env=environment,
                stdout=log_file,
                stderr=log_file,
                preexec_fn=partial(set_parent_death_signal, os.getpid()),
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    def is_running(self) -> bool:
        """Return whether the process has not yet exited."""
        return self._process.poll() is None

    def wait(self, timeout: float | None = None) -> str:
        """Wait up to `timeout` seconds for the process to succeed, and return its output. Raise `CallError` if not."""
        try:
            exit_status = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise CallTimeoutError(f"{self.name} took over {timeout:.0f} s", self.read_output()) from None
        output = self.read_output()
        if exit_status == -signal.SIGKILL:
            raise CallOutOfMemoryError(f"{self.name} was killed, perhaps because it ran out of memory", output)
        if exit_status < 0:
            raise CallError(f"{self.name} was killed by {signal.Signals(-exit_status).name}", output)
        if exit_status != 0:
            error_type = self._get_error_type(exit_status)
            raise error_type(f"{self.name} failed: {self._find_cause(output) or exit_status}", output)
        return output

    def read_output(self) -> str:
        """Return what the process has written to standard output and standard error so far."""
        return self._log_path.read_text(errors="replace")

    def _find_cause(self, output: str) -> str:
        return output.strip().rpartition("\n")[2].removeprefix("Error: ")

    def _get_error_type(self, exit_status: int) -> type[CallError]:
        return CallError


class PendingCall(ChildProcess):
    """A running call of `function`, given as `module:name`, with keyword arguments that are passed as JSON.

    An argument that JSON cannot represent, such as a path, arrives as a string.
    """

    def __init__(self, function: str, environment: dict[str, str] | None = None, **arguments: object) -> None:
        self._result_file = tempfile.NamedTemporaryFile()  # noqa: SIM115  (closed in __exit__)
        serialized_arguments = json.dumps(arguments, default=str)
        super().__init__(function, __name__, [function, serialized_arguments, self._result_file.name], environment)

    def __exit__(self, *exception_info: object) -> None:
        super().__exit__(*exception_info)
        self._result_file.close()

    def get_result(self, timeout: float | None = None) -> Any:
        """Wait up to `timeout` seconds for the function, and return its result, decoded from JSON."""
        self.wait(timeout)
        return json.load(self._result_file)

    def _find_cause(self, output: str) -> str:
        """The last line of output may be a warning from another thread or a helper process, so it is the fallback."""
        return Path(self._result_file.name).read_text(errors="replace") or super()._find_cause(output)

    def _get_error_type(self, exit_status: int) -> type[CallError]:
        return CallOutOfMemoryError if exit_status == _EXIT_OUT_OF_MEMORY else CallError


def call_in_subprocess(
    function: str, environment: dict[str, str] | None = None, timeout: float | None = None, **arguments: Any
) -> Any:
    """Run a `PendingCall`, wait up to `timeout` seconds, and return its result."""
    with PendingCall(function, environment, **arguments) as pending_call:
        return pending_call.get_result(timeout)


def import_function(path: str) -> Callable[..., object]:
    """Return the function that `path` names as `module:name`."""
    module_name, _, function_name = path.partition(":")
    with suspend_gc_for_imports():
        return getattr(importlib.import_module(module_name), function_name)


def main() -> None:
    """The child's side of a `PendingCall`. The result file receives the result, or else a summary of the exception."""
    function_path, serialized_arguments, result_path = sys.argv[1:]
    exit_status = 0
    try:
        function = import_function(function_path)
        result = function(**json.loads(serialized_arguments))
        Path(result_path).write_text(json.dumps(result))
    except Exception as error:
        traceback.print_exc()
        summary = " ".join(str(error).split())[:_MAX_SUMMARY_LENGTH]
        Path(result_path).write_text(f"{type(error).__name__}: {summary}", errors="backslashreplace")
        exit_status = _EXIT_OUT_OF_MEMORY if isinstance(error, OutOfMemoryError | MemoryError) else _EXIT_FAILURE
    os._exit(exit_status)  # a normal interpreter shutdown takes seconds, and prints warnings


if __name__ == "__main__":
    main()
