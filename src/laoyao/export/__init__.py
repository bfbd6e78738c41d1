"""`laoyao export`: `convert` maps the tensors, `parity_check` compares with Megatron, and `writer` writes the files."""
