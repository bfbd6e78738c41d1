"""The cache of tuning results, which all of a user's runs share."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from laoyao.errors import UserError
from laoyao.run.tuning import Tuning
from laoyao.train.cache_key import describe_code_paths
from laoyao.train.tuning.search_space import SearchSpace
from laoyao.utils import dependencies
from laoyao.utils.files import compute_fingerprint, read_record, write_record, write_text
from laoyao.utils.logging import logger

LOCK_TIMEOUT_SECONDS = 1200
LOCK_POLL_INTERVAL_SECONDS = 0.5
LOSS_COEFFICIENTS = {"aux_loss", "z_loss"}  # of the model's settings, only these do not affect its speed


def get_cache_path(search_space: SearchSpace) -> Path:
    """Return the file of the search space's result. The trials of a sweep share it unless their shapes differ."""
    recipe = search_space.recipe
    planner = search_space.planner
    cache_key = describe_code_paths(recipe, planner.rank_count, planner.hardware) | {
        "model": recipe.model.model_dump(mode="json", exclude=LOSS_COEFFICIENTS),
        "seq_length": recipe.seq_length,
        "micro_batch_size": recipe.micro_batch_size,
        "options": [
            [option.layers, option.kernels, search_space.list_optional_kernels(option)]
            for option in search_space.options
        ],
    }
    return dependencies.get_cache_directory() / "tuning" / f"{compute_fingerprint(cache_key)}.json"


def read_cached_tuning(search_space: SearchSpace) -> Tuning | None:
    """Return the cached result, or None if there is none or it cannot be read."""
    path = get_cache_path(search_space)
    try:
        return Tuning.from_dict(read_record(path), path)
    except (OSError, UserError):
        return None


def write_cached_tuning(search_space: SearchSpace, tuning: Tuning) -> None:
    """Store the result. A cache that cannot be written only causes a warning."""
    try:
        write_record(get_cache_path(search_space), tuning.to_dict())
    except OSError as error:
        logger.warning(f"the result of tuning cannot be cached: {error}")


def write_failure_log(search_space: SearchSpace, text: str) -> None:
    """Store the output of the failed trials beside the result."""
    path = get_cache_path(search_space).with_suffix(".log")
    with suppress(OSError):
        write_text(path, text)
        logger.info(f"The logs of the dropped candidates are in {path}")


@contextmanager
def lock_cache_entry(search_space: SearchSpace, on_poll: Callable[[], None]) -> Iterator[None]:
    """Wait while another process tunes the same search space. Where the lock is unavailable, both tune."""
    path = get_cache_path(search_space).with_suffix(".lock")
    with ExitStack() as exit_stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            _wait_for_lock(exit_stack.enter_context(path.open("a")), on_poll)
        yield


def _wait_for_lock(file: TextIO, on_poll: Callable[[], None]) -> None:
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    is_first_attempt = True
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        if is_first_attempt:
            logger.info("Waiting for another process that is tuning the same settings")
        is_first_attempt = False
        on_poll()
        time.sleep(LOCK_POLL_INTERVAL_SECONDS)
