"""The data pipeline: download text, tokenize it into shards, and sample training sequences from the shards."""
