"""The public functions, which validate their arguments and describe each GEMM as a `Projection`."""
