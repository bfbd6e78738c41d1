"""Tuning: selecting the layers, the Triton kernels and the micro-batch size by measurement on this node.

- `search_space`: what may be selected for a run, and applying a result to it.
- `search`: the order of the trials, and the selection.
- `runner`: runs each trial in processes of its own, within the time limit.
- `worker`: one rank of a trial, which selects tile sizes, checks parity and times training steps.
- `cache` stores a result, and `table` formats it.
"""
