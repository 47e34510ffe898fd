"""Transformer Engine's collective GEMM kernels. TE itself is imported only once a job could use it."""
