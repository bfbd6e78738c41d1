"""The implementation of scripts/gpu_check.sh. tests/gpu runs the same correctness parts under pytest."""
