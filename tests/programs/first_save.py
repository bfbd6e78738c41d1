"""Trains with the first save due after step 1. With `corrupt`, that checkpoint is corrupted before its verification.

Usage: first_save.py RUN_DIRECTORY DATA_DIRECTORY intact|corrupt
"""

import sys
from pathlib import Path

from laoyao import api
from laoyao.errors import UserError

run_directory, data_directory, mode = sys.argv[1:]
config = api.pretrain_config("tiny", run_dir=run_directory, data=data_directory, settings=["train_iters=4"])

from laoyao.bridge.callbacks import checkpoint  # noqa: E402

checkpoint.FIRST_SAVE_SECONDS = 0
original_find_damaged_record = checkpoint.find_damaged_record


def corrupt_and_verify(checkpoint_directory, *arguments):
    """Overwrite 4 KiB of the checkpoint's tensor data, and then verify it."""
    data_path = next(Path(checkpoint_directory).glob("*.distcp"))
    with data_path.open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"\xff" * 4096)
    return original_find_damaged_record(checkpoint_directory, *arguments)


if mode == "corrupt":
    checkpoint.find_damaged_record = corrupt_and_verify
try:
    sys.exit(api.pretrain(config))
except UserError as error:
    sys.exit(f"Error: {error}")
