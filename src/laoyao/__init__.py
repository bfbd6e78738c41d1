"""Pretrain a mixture-of-experts model on Megatron-Bridge, from parquet to a scored Hugging Face model."""

__version__ = "0.1.0"

# Defined here, so that the command line can show it without importing the tokenizer libraries.
DEFAULT_TOKENIZER = "zai-org/GLM-5.2"
