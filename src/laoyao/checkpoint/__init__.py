"""Megatron's checkpoints: finding, validating, reading, writing and pruning them."""
