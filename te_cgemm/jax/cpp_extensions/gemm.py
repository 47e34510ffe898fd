"""What we have of `transformer_engine.jax.cpp_extensions.gemm`."""

from te_cgemm import CollectiveOp, CollectiveOpSet, collective_gemm_bootstrap, gemm, noop_collective_op_set

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "gemm", "noop_collective_op_set"]
