"""The whole block on every device of a plan: the router, the experts, and the sums over the batch."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.core.layout import axes_in
from te_cgemm._src.core.remat import as_dot_result
from te_cgemm._src.core.shard_map import REPLICATED, Sharded, on_shards
from te_cgemm._src.ops.moe.pipeline import Operands
from te_cgemm._src.ops.moe.queues import Queues
from te_cgemm._src.ops.moe.routing import Router, one_hot, router_logits
from te_cgemm._src.ops.moe.rule import Experts, named, run_experts


class Parameters(NamedTuple):
    gate: Any
    wi: Any
    wo: Any
    wi_bias: Any  # [experts, 2, ffn]
    wo_bias: Any
    expert_bias: Any


@partial(jax.jit, static_argnums=(0, 1))
def run(router: Router, experts: Experts, x: jax.Array, parameters: Parameters) -> Any:
    """The output, the auxiliary loss or None, and [devices, 1] the visits that each device was asked for."""
    plan = experts.plan
    tokens, by_expert = plan.tokens.layout, plan.group.axes
    of_x = Sharded((*tokens, ()), pad_with=0)
    layouts = Parameters(((), ()), *plan.weights, (by_expert, (), ()), (by_expert, ()), ((),))
    inputs = of_x, Sharded(tokens, pad_with=False), Parameters._make(map(Sharded, layouts))
    by_device = tuple(axis for axis in plan.mesh.axis_names if axis in axes_in(tokens))
    outputs = of_x, REPLICATED, Sharded((by_device, ()))
    is_real = jnp.ones(x.shape[:-1], bool)
    return on_shards(plan, partial(_on_device, router, experts), inputs, outputs)(x, is_real, parameters)


def _on_device(router: Router, experts: Experts, x: jax.Array, is_real: jax.Array, given: Parameters) -> Any:
    plan, collectives, wide = experts.plan, experts.collectives, jnp.promote_types(x.dtype, jnp.float32)
    varying = set(plan.summed_axes).union(*map(varying_axes, jax.tree.leaves((x, given))))

    def own(array: jax.Array | None, dtype: Any) -> Any:
        """Its gradient is summed over the devices in this dtype."""
        return array if array is None else vary_over(array.astype(dtype), varying)

    rows, is_real = own(x, x.dtype).reshape(-1, x.shape[-1]), own(is_real, bool).ravel()
    with experts.scope("routing"):
        logits = router_logits(rows, own(given.gate, wide), given.gate.dtype)
        # Pieces that remat has saved fit only the choice that made them, and a near-tie could fall otherwise again.
        chosen = named(router.choose(logits, own(given.expert_bias, wide)), tuple(itertools.chain(*experts.names)))
        queues, asked = Queues.of(chosen, is_real, router.experts, plan.capacity, collectives)
        weights = jnp.where(queues.place < 0, 0, router.weigh(logits, chosen))
    matrices = own(given.wi, x.dtype), own(given.wo, x.dtype)
    bias = None if given.wi_bias is None else own(given.wi_bias, wide).reshape(plan.local_experts, -1)
    y = run_experts(experts, queues, Operands(rows, weights, *matrices, bias))
    with experts.scope("routing"):
        if given.wo_bias is not None:
            of_experts = jnp.where(one_hot(chosen, router.experts), weights[..., None], 0).sum(1)
            biases = collectives.all_gather(own(given.wo_bias, wide), 0)
            y = (y + jnp.dot(of_experts, biases, precision="highest")).astype(y.dtype)
        aux_loss = None
        if router.aux_loss_coeff:
            sums = jnp.where(is_real[:, None], router.shares(logits), 0).sum(0), asked[collectives.rank()].astype(wide)
            aux_loss = router.aux_loss(*jax.lax.psum(jnp.stack(sums), plan.summed_axes))
        received = asked.reshape(collectives.group.size, collectives.group.size, -1)[:, collectives.rank()].sum(
            dtype=jnp.int32
        )
    return named(as_dot_result(y.reshape(x.shape)), experts.names.output), aux_loss, received.reshape(1, 1)
