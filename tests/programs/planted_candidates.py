"""A sitecustomize module that makes the tuning candidates listed in PLANTED_CANDIDATES slow, wrong, crash or hang."""

import os
import signal
import sys
import time

planted_names = os.environ["PLANTED_CANDIDATES"].split(",")

if any("serve_request" in argument for argument in sys.orig_argv):
    from laoyao.bridge import loss
    from laoyao.bridge.layers import triton_modules

    compute_cross_entropy = loss._compute_cross_entropy
    accumulate_weight_gradient = triton_modules.accumulate_weight_gradient

    def compute_slow_cross_entropy(*args, **kwargs):
        """Advance the clock instead of sleeping, so that the outcome does not depend on the machine's speed."""
        read_clock = time.time
        time.time = lambda: read_clock() + 100
        return compute_cross_entropy(*args, **kwargs)

    def ignore_ragged_last_block(grad_weights, grad_output, inputs, group_ends):
        accumulate_weight_gradient(grad_weights, grad_output, inputs, group_ends // 128 * 128)

    def crash_on_last_rank(query, *_args):
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        return query

    def hang(*_args):
        time.sleep(3600)

    if "slow default loss" in planted_names:
        loss._compute_cross_entropy = compute_slow_cross_entropy
    if "wrong mlp" in planted_names:
        triton_modules.accumulate_weight_gradient = ignore_ragged_last_block
    if "crashing attention" in planted_names:
        triton_modules.compute_document_attention = crash_on_last_rank
    if "hanging mlp" in planted_names:
        triton_modules.accumulate_weight_gradient = hang
