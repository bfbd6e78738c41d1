"""Triton kernels for training on a GPU, which `own_kernels` selects.

- `attention`: FlashAttention over packed documents.
- `grouped_gemm`: one matrix multiplication for each expert in a single launch, and its weight gradient.
- `grouped_swiglu`: the same GEMM with SwiGLU, or its backward pass, fused into the epilogue.
- `gemm_tiles`: the tiling and the main loop that those two share.
- `cross_entropy`: the loss and its gradient, in place.
- `launcher`: gives each launch its tile sizes, which `config.tiles` lists.

A *program* is one instance of a kernel in its launch grid (a CUDA thread block). An argument that ends in `_ptr` is a
pointer. One that ends in `_desc` is a tensor descriptor: it loads and stores whole tiles of shape `block_shape` at a
given offset (with TMA on Hopper), reads zeros beyond the tensor's bounds, and drops stores there.

Without a GPU, TRITON_INTERPRET=1 runs the kernels for the tests.
"""
