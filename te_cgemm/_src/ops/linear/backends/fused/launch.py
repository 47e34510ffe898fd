"""The fused kernel on one device's shards as a JAX operation, on whichever peers it is given."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.lax import optimization_barrier as fence
from jax.tree_util import PyTreeDef

from te_cgemm._src.compat.compiling import lower_again_for_other_devices, lowering_target
from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.core.primitives import lower_untyped, own_primitive
from te_cgemm._src.kernels.sm90.collective_gemm import interpreter_process, kernel
from te_cgemm._src.kernels.sm90.collective_gemm.interpreter import Interpreter
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers, Real
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem
from te_cgemm._src.ops.linear.backends.fused import limits
from te_cgemm._src.ops.linear.backends.fused.reference import plain_gemm


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def launch(problem: Problem, peers: Peers, collectives: Collectives, operands: GemmOperands) -> list[jax.Array]:
    """Return the kernel's results on one device's shards.

    Where one launch runs all ranks, the group's first device is sent the operands and hands out the results.
    """
    axes = collectives.group.axes
    runs_all_ranks = peers.ranks_per_launch > 1
    match_tokens_variance = partial(vary_over, axes=varying_axes(operands.tokens))

    def stack_ranks(array: jax.Array) -> jax.Array:
        return jax.lax.all_gather(array, axes) if runs_all_ranks else array[None]

    def own_result(stacked: jax.Array) -> jax.Array:
        if runs_all_ranks:
            stacked = jax.lax.all_to_all(stacked, axes, 0, 0)
        return stacked[0]

    stacked = jax.tree.map(stack_ranks, operands._replace(scale=None))._replace(scale=operands.scale)
    is_leader = collectives.rank() == 0 if runs_all_ranks else True
    result_types = problem.result_types(stacked)

    def compute() -> list[jax.Array]:
        arrays, tree = jax.tree.flatten(stacked)
        return _primitive.bind(*arrays, problem=problem, peers=peers, tree=tree)

    def zeros() -> list[jax.Array]:
        return [match_tokens_variance(jnp.zeros(result.shape, result.dtype)) for result in result_types]

    if isinstance(peers.target, Interpreter):
        interpret = partial(interpreter_process.interpret, problem, peers)
        results = jax.pure_callback(interpret, result_types, stacked, is_leader, vmap_method="sequential")
        results = [match_tokens_variance(result) for result in results]
    elif runs_all_ranks:
        results = jax.lax.cond(is_leader, compute, zeros)
    else:
        results = compute()
    return [own_result(result) for result in results]


@launch.defjvp
def _launch_jvp(
    problem: Problem,
    peers: Peers,
    collectives: Collectives,
    primals: tuple[GemmOperands],
    tangents: tuple[GemmOperands],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Compute the tangents with plain collectives. Only second derivatives come here."""
    results = launch(problem, peers, collectives, *primals)
    _, result_tangents = jax.jvp(partial(plain_gemm, problem, collectives), primals, tangents)
    return results, result_tangents


def _result_types(
    *arrays: jax.core.ShapedArray, problem: Problem, peers: Peers, tree: PyTreeDef
) -> list[jax.core.ShapedArray]:
    operands = tree.unflatten(arrays)
    results = problem.result_types(operands)
    return [operands.tokens.update(shape=result.shape, dtype=result.dtype) for result in results]


def _lower(context: mlir.LoweringRuleContext, *arrays: Any, problem: Problem, peers: Peers, tree: PyTreeDef) -> Any:
    if isinstance(peers, Real):
        # JAX reuses a trace for other devices, so those that were approved may not be these.
        refusals = limits.lowering_refusals(*lowering_target(context))
        if refusals:
            raise NotImplementedError(f"This function was traced for the backend fused, but {refusals[0]}.")

    def run(*arrays: jax.Array) -> list[jax.Array]:
        # In a loop, XLA would fuse the kernel with the slices around it. Such a fusion hands the kernel's runtime the
        # wrong buffers when the ranks exchange addresses.
        with jax.enable_x64(False):
            return fence(kernel.run(problem, peers, tree.unflatten(fence(arrays))))

    return lower_untyped(run, context, arrays)


# Pallas's own rule for vmap would let the members of a batch share their counters.
_primitive = own_primitive("te_cgemm_fused", _result_types, _lower)
lower_again_for_other_devices(_primitive)
