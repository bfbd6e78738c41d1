"""The layer backends, and the specs that assemble them into Megatron's model."""
