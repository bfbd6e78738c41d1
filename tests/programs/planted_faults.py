"""A sitecustomize module that injects the faults listed in PLANTED_FAULTS: `export`, `attention` or `resume`."""

import os
import sys

fault_names = os.environ["PLANTED_FAULTS"].split(",")
command_line = " ".join(sys.orig_argv)

if "export" in fault_names and "laoyao export" in command_line:
    print("Error: the planted export fault", flush=True)
    os._exit(1)

if "attention" in fault_names and "laoyao.bridge.parity" in command_line:
    from laoyao.bridge.layers import attention

    original_compute_attention = attention.compute_attention

    def compute_zero_attention(*args, **kwargs):
        return 0 * original_compute_attention(*args, **kwargs)

    attention.compute_attention = compute_zero_attention

if "resume" in fault_names and "laoyao.train.worker" in command_line:
    from laoyao.bridge.callbacks.initialization import InitializationCallback

    original_on_train_start = InitializationCallback.on_train_start

    def reset_optimizer_momentum(self, context):
        for optimizer in context.optimizer.chained_optimizers:
            for parameter_state in optimizer.optimizer.state.values():
                parameter_state["exp_avg"].zero_()
        original_on_train_start(self, context)

    InitializationCallback.on_train_start = reset_optimizer_momentum
