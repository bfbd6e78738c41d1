"""Trains while rank 1's checkpoint writer fails in three different ways.

Usage: failing_writer.py RUN_DIRECTORY DATA_DIRECTORY [KEY=VALUE]...
Like many users' scripts, it has no `__main__` guard.
"""

import os
import signal
import sys

from laoyao import api

# By the number of completed steps. A save follows steps 2, 4, 6, 8 and 10.
SIGNALS_BY_STEP = {
    1: signal.SIGKILL,  # dead before the save
    4: signal.SIGTERM,  # dies while the save is pending
    6: signal.SIGSTOP,  # hangs while the save is pending
}

run_directory, data_directory, *overrides = sys.argv[1:]
config = api.pretrain_config("tiny", run_dir=run_directory, data=data_directory, settings=overrides)

from megatron.bridge.training.callbacks import Callback  # noqa: E402  (pretrain_config makes it importable)


class SignalWriterCallback(Callback):
    def on_train_step_start(self, context):
        step = context.state.train_state.step
        if step in SIGNALS_BY_STEP and os.environ["RANK"] == "1":
            writer = context.state.async_calls_queue.persistent_caller.process
            os.kill(writer.pid, SIGNALS_BY_STEP[step])


sys.exit(api.pretrain(config, [SignalWriterCallback()]))
