"""A GEMM that makes its own all-gather or reduce-scatter."""
