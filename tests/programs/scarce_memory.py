"""A sitecustomize module that makes a rank run out of memory if its micro-batch size is above 2."""

import sys

MAX_MICRO_BATCH_SIZE = 2

if "laoyao.train.worker" in sys.orig_argv:
    import torch

    original_embedding = torch.nn.functional.embedding

    def embed_or_exhaust_memory(token_ids, *args, **kwargs):
        if len(token_ids) > MAX_MICRO_BATCH_SIZE:
            torch.empty(2**50)
        return original_embedding(token_ids, *args, **kwargs)

    torch.nn.functional.embedding = embed_or_exhaust_memory
