"""A model that is small enough for Triton's interpreter, and has the head dimension that the kernels need."""

from laoyao.data.synthetic import write_documents

INTERPRETER = {"TRITON_INTERPRET": "1"}
VOCAB_SIZE = 300
TRITON_OVERRIDES = [
    "precision=fp32",
    "seq_length=120",
    "global_batch_size=4",
    "model.layers=2",
    "model.moe_layers=[1]",
    "model.experts=3",
    "model.top_k=2",
    "model.hidden_size=128",
    "model.attention_heads=2",
    "model.query_groups=1",
    # Neither is a multiple of a tile size.
    "model.mlp_size=144",
    "model.expert_size=272",
]


def write_small_data(directory):
    """Write shards with a small vocabulary, and return `directory`."""
    return write_documents(directory, VOCAB_SIZE, 20_000, mean_length=50, id_limit=64)
