"""What the fused kernel computes, written with a plain GEMM and plain collectives."""

import jax
import jax.numpy as jnp

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Operands, Problem


def plain_gemm(problem: Problem, collectives: Collectives, operands: Operands) -> list[jax.Array]:
    """Return the kernel's results on one rank's arrays."""
    tokens, weights, scale, _ = operands
    cargo = problem.cargo(operands)
    gathered = [] if cargo is None else [collectives.all_gather(cargo, 1)]
    dims = ((2,), (problem.contracted_dim,)), ((), ())
    result = jax.lax.dot_general(gathered[0] if problem.gathers else tokens, weights, dims, None, jnp.float32)
    result = (result if scale is None else result * scale).astype(problem.dtype)
    if not problem.gathers:
        result = collectives.reduce_scatter(result, 1)
    return [result, *gathered] if problem.returns_gathered else [result]
