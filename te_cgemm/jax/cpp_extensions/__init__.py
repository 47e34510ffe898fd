"""What we have of `transformer_engine.jax.cpp_extensions`."""

from te_cgemm.jax.cpp_extensions.gemm import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    gemm,
    noop_collective_op_set,
)

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "gemm", "noop_collective_op_set"]
