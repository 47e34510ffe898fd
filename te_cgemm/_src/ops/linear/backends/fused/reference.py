"""What the fused kernel computes, written with a plain GEMM and plain collectives."""

import jax
import jax.numpy as jnp

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem


def plain_gemm(problem: Problem, collectives: Collectives, operands: GemmOperands) -> list[jax.Array]:
    """Return the kernel's results on one rank's arrays."""
    tokens, weights, scale, _ = operands
    payload = problem.payload(operands)
    gathered = [] if payload is None else [collectives.all_gather(payload, 1)]
    lhs = gathered[0] if problem.gathers else tokens
    dims = ((2,), (problem.contracted_dim,)), ((), ())
    result = jax.lax.dot_general(lhs, weights, dims, preferred_element_type=jnp.float32)
    if scale is not None:
        result = result * scale
    result = result.astype(problem.dtype)
    if not problem.gathers:
        result = collectives.reduce_scatter(result, 1)
    return [result, *gathered] if problem.returns_gathered else [result]
