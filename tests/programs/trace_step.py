"""Trains three steps, and writes rank 0's events in the last one to RUN_DIRECTORY/events.json.

An event is [kind, name, calling module], where the kind is `collective`, `host read` or `call`.

Usage: trace_step.py RUN_DIRECTORY DATA_DIRECTORY [KEY=VALUE]...
"""

import json
import sys
from pathlib import Path

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from laoyao import api

COLLECTIVE_PREFIXES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast", "barrier", "gather")
HOST_READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__")  # on a GPU, each would wait for it
TRACED_CALLS = (
    "accumulate_weight_gradient",
    "_quantize_and_transpose",
    "finish_grad_sync",
    "step_with_ready_grads",
)
events = []


def find_calling_module(frame):
    """Return the innermost module on the stack that is neither PyTorch's nor this program."""
    while frame.f_globals["__name__"].startswith(
        ("torch", "__main__", "typing_extensions", "warnings", "_py_warnings")
    ):
        frame = frame.f_back
    return frame.f_globals["__name__"]


def record_call(frame, event, _argument):
    if event != "call":
        return
    name = frame.f_code.co_name
    is_collective = frame.f_globals.get("__name__") == dist.distributed_c10d.__name__
    if is_collective and name.startswith(COLLECTIVE_PREFIXES) and not is_nested_collective(frame):
        events.append(["collective", name, find_calling_module(frame)])
    elif name in TRACED_CALLS:
        events.append(["call", name, frame.f_globals["__name__"]])


def is_nested_collective(frame):
    """A collective may call another, or be dispatched again through the torch function mode."""
    while frame := frame.f_back:
        if frame.f_globals["__name__"] == dist.distributed_c10d.__name__:
            return True
    return False


class HostReadRecorder(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in HOST_READS:
            events.append(["host read", function.__name__, find_calling_module(sys._getframe())])
        return function(*args, **kwargs or {})


def main(run_directory, data_directory, *overrides):
    settings = [*overrides, "train_iters=3"]
    config = api.pretrain_config("tiny", run_dir=run_directory, data=data_directory, settings=settings)
    config.checkpoint.save = None
    config.ddp.bucket_size = 10_000  # so that a small model has several buckets

    from megatron.bridge.training.callbacks import Callback  # pretrain_config makes it importable

    recorder = HostReadRecorder()

    class TraceCallback(Callback):
        """It runs after the built-in callbacks, so the trace covers one whole iteration of Bridge's loop."""

        def on_train_step_end(self, context):
            completed_steps = context.state.train_state.step + 1
            if completed_steps == 2:
                recorder.__enter__()
                sys.setprofile(record_call)
            elif completed_steps == 3:
                sys.setprofile(None)
                recorder.__exit__(None, None, None)
                Path(run_directory, "events.json").write_text(json.dumps(events))

    api.pretrain(config, [TraceCallback()] if dist.get_rank() == 0 else [])


if __name__ == "__main__":
    main(*sys.argv[1:])
