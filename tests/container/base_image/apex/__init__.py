"""Stands in for Apex, which needs a CUDA compiler to build. Megatron chooses Apex's modules wherever they import."""
