"""Calling a function on several local ranks, in processes that have imported Megatron before they are needed."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from laoyao.train.worker_environment import create_worker_environments, find_free_port
from laoyao.utils.files import read_json, write_text
from laoyao.utils.subprocess_call import CallError, CallOutOfMemoryError, CallTimeoutError, PendingCall, import_function

IMPORT_TIMEOUT_SECONDS = 600  # a cold network file system can take minutes
POLL_INTERVAL_SECONDS = 0.05
REQUEST_FILE = "request.json"


def serve_request(directory: str) -> object:
    """Import Megatron, wait for the request file in `directory`, and return the result of its call."""
    import_function("laoyao.bridge.pretrain:run_pretrain")
    Path(directory, f"{os.environ['RANK']}.ready").touch()
    request_path = Path(directory, REQUEST_FILE)
    while not request_path.exists():
        time.sleep(POLL_INTERVAL_SECONDS)
    request = read_json(request_path)
    os.environ["MASTER_PORT"] = str(request["port"])
    return import_function(request["function"])(**request["arguments"])


class RankGroup:
    """One process for each rank, for a single call. They start importing at once, and end with the `with` block."""

    def __init__(self, rank_count: int) -> None:
        self._exit_stack = ExitStack()
        self._directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="laoyao-ranks-")))
        self._calls = []
        for rank, environment in enumerate(create_worker_environments(rank_count)):
            call = PendingCall(f"{__name__}:{serve_request.__name__}", environment, directory=self._directory)
            call.name = f"rank {rank}"
            self._calls.append(self._exit_stack.enter_context(call))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._exit_stack.close()

    def wait_for_imports(self, on_poll: Callable[[], None] = lambda: None) -> None:
        """Block until every rank is ready for the call. `on_poll` runs repeatedly, and may raise to cancel."""

        def have_all_imported() -> bool:
            return len(list(self._directory.glob("*.ready"))) == len(self._calls)

        self._wait_until(have_all_imported, IMPORT_TIMEOUT_SECONDS, on_poll)

    def call_function(
        self, function: str, arguments: Mapping[str, object], timeout: float, on_poll: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """Call `function`, given as `module:name`, and return each rank's result. `timeout` excludes the imports.

        Raises `CallError` as soon as one rank fails, since the others may wait for it forever.
        """
        self.wait_for_imports(on_poll)
        # The port is chosen now, because another process could have taken one that was free at the start.
        request = {"function": function, "arguments": arguments, "port": find_free_port()}
        write_text(self._directory / REQUEST_FILE, json.dumps(request, default=str))
        self._wait_until(lambda: not any(call.is_running() for call in self._calls), timeout, on_poll)
        return [call.get_result() for call in self._calls]

    def _wait_until(self, condition: Callable[[], bool], timeout: float, on_poll: Callable[[], None]) -> None:
        deadline = time.monotonic() + timeout
        while True:
            is_done = condition()
            self._raise_if_failed()
            if is_done:
                return
            if time.monotonic() > deadline:
                raise CallTimeoutError(f"it did not finish within {timeout:.0f} s", self._calls[0].read_output())
            on_poll()
            time.sleep(POLL_INTERVAL_SECONDS)

    def _raise_if_failed(self) -> None:
        errors = []
        for call in self._calls:
            if not call.is_running():
                try:
                    call.wait()
                except CallError as error:
                    errors.append(error)
        if errors:  # a rank that runs out of memory makes the others crash
            raise next((error for error in errors if isinstance(error, CallOutOfMemoryError)), errors[0])
