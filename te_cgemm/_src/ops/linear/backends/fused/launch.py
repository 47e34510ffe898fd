"""A product on one device's shards as a JAX operation, on whichever peers it is given."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as fence

from te_cgemm._src.compat.compiling import lower_again_for_other_devices, lowering_target
from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.core.primitives import lower_untyped, own_primitive
from te_cgemm._src.kernels.sm90.collective_gemm import helper, kernel
from te_cgemm._src.kernels.sm90.collective_gemm.interpreter import Interpreter
from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers, Real
from te_cgemm._src.kernels.sm90.collective_gemm.problem import Operands, Problem
from te_cgemm._src.ops.linear.backends.fused import limits
from te_cgemm._src.ops.linear.backends.fused.reference import plain_gemm


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def launch(product: Problem, peers: Peers, collectives: Collectives, operands: Operands) -> list[jax.Array]:
    """Where one launch plays all ranks, the group's first device is sent the operands and hands out the results."""
    axes, hosts = collectives.group.axes, peers.hosted > 1
    stack = partial(jax.lax.all_gather, axis_name=axes) if hosts else lambda array: array[None]
    stacked = jax.tree.map(stack, operands._replace(scale=None))._replace(scale=operands.scale)
    leads, types = collectives.rank() == 0 if hosts else True, product.result_types(stacked)
    varying = partial(vary_over, axes=varying_axes(operands.tokens))

    def compute() -> list[jax.Array]:
        arrays, tree = jax.tree.flatten(stacked)
        return _primitive.bind(*arrays, product=product, peers=peers, tree=tree)

    if isinstance(peers.chip, Interpreter):
        interpret = partial(helper.interpret, product, peers)
        results = list(map(varying, jax.pure_callback(interpret, types, stacked, leads, vmap_method="sequential")))
    elif hosts:
        results = jax.lax.cond(leads, compute, lambda: [varying(jnp.zeros(each.shape, each.dtype)) for each in types])
    else:
        results = compute()
    return [(jax.lax.all_to_all(each, axes, 0, 0) if hosts else each)[0] for each in results]


@launch.defjvp
def _tangents(product: Problem, peers: Peers, collectives: Collectives, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Only second derivatives come here, and they use plain collectives."""
    return launch(product, peers, collectives, *primals), jax.jvp(
        partial(plain_gemm, product, collectives), primals, tangents
    )[1]


def _result_types(*arrays: Any, product: Problem, peers: Peers, tree: Any) -> list[Any]:
    operands = tree.unflatten(arrays)
    return [operands.tokens.update(shape=each.shape, dtype=each.dtype) for each in product.result_types(operands)]


def _lower(context: Any, *arrays: Any, product: Problem, peers: Peers, tree: Any) -> Any:
    # JAX reuses a trace for other devices, so those that were approved may not be these.
    if isinstance(peers, Real) and (problems := limits.lowering_problems(*lowering_target(context))):
        raise NotImplementedError(f"This function was traced for the backend fused, but {problems[0]}.")

    def run(*arrays: jax.Array) -> list[jax.Array]:
        # In a loop, XLA would fuse the kernel with the slices around it. Such a fusion hands the kernel's runtime the
        # wrong buffers when the ranks exchange addresses.
        with jax.enable_x64(False):
            return fence(kernel.run(product, peers, tree.unflatten(fence(arrays))))

    return lower_untyped(run, context, arrays)


# Pallas's own rule for vmap would let the members of a batch share their counters.
_primitive = own_primitive("te_cgemm_fused", _result_types, _lower)
lower_again_for_other_devices(_primitive)
