"""The whole MoE block on every device of a plan: the router, the experts, and the sums over the batch."""

import functools
import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.core.layout import axes_in
from te_cgemm._src.core.remat import as_dot_result
from te_cgemm._src.core.shard_map import REPLICATED, Sharded, on_shards
from te_cgemm._src.ops.moe.pipeline import ExpertOperands
from te_cgemm._src.ops.moe.queues import Queues
from te_cgemm._src.ops.moe.routing import TopKRouter, one_hot, router_logits
from te_cgemm._src.ops.moe.rule import Experts, run_experts, with_checkpoint_names

# The output, the auxiliary loss or None, and [devices, 1], the number of assignments that were routed to each device.
MoeResults = tuple[jax.Array, jax.Array | None, jax.Array]


class MoeParameters(NamedTuple):
    """The block's arrays, or their layouts. A bias may be None."""

    gate: Any
    wi: Any
    wo: Any
    wi_bias: Any  # [experts, 2, ffn]
    wo_bias: Any
    expert_bias: Any


@partial(jax.jit, static_argnums=(0, 1))
def run(router: TopKRouter, experts: Experts, x: jax.Array, parameters: MoeParameters) -> MoeResults:
    """Run the block on global arrays."""
    plan = experts.plan
    token_layout = plan.tokens.layout
    ep_axes = plan.group.axes
    activations = Sharded((*token_layout, ()), pad_with=0)
    parameter_layouts = MoeParameters(
        gate=Sharded(((), ())),
        wi=Sharded(plan.wi_layout),
        wo=Sharded(plan.wo_layout),
        wi_bias=Sharded((ep_axes, (), ())),
        wo_bias=Sharded((ep_axes, ())),
        expert_bias=Sharded(((),)),
    )
    device_axes = tuple(axis for axis in plan.mesh.axis_names if axis in axes_in(token_layout))
    inputs = (activations, Sharded(token_layout, pad_with=False), parameter_layouts)
    outputs = (activations, REPLICATED, Sharded((device_axes, ())))
    is_real = jnp.ones(x.shape[:-1], bool)  # Padding makes it False.
    return on_shards(plan, partial(_on_device, router, experts), inputs, outputs)(x, is_real, parameters)


def _on_device(
    router: TopKRouter, experts: Experts, x: jax.Array, is_real: jax.Array, parameters: MoeParameters
) -> MoeResults:
    plan = experts.plan
    collectives = experts.collectives
    accumulator_dtype = jnp.promote_types(x.dtype, jnp.float32)
    all_varying_axes = set(plan.token_axes).union(*map(varying_axes, jax.tree.leaves((x, parameters))))

    def varying(array: jax.Array, dtype: DTypeLike) -> jax.Array:
        """Cast the array and then let it vary, so that its gradient is summed over the devices in `dtype`."""
        return vary_over(array.astype(dtype), all_varying_axes)

    rows = varying(x, x.dtype).reshape(-1, x.shape[-1])
    is_real = varying(is_real, bool).ravel()
    with experts.scope("routing"):
        logits = router_logits(rows, varying(parameters.gate, accumulator_dtype), parameters.gate.dtype)
        expert_bias = None if parameters.expert_bias is None else varying(parameters.expert_bias, accumulator_dtype)
        chosen = router.choose(logits, expert_bias)
        # Pieces that remat has saved fit only the choice that made them, and a near-tie could fall otherwise again.
        chosen = with_checkpoint_names(chosen, tuple(itertools.chain(*experts.checkpoint_names)))
        exchanges = [
            Queues.of(*tokens, router.experts, plan.capacity, collectives)
            for tokens in zip(plan.by_exchange(chosen), plan.by_exchange(is_real), strict=True)
        ]
        queues = [own for own, _ in exchanges]
        requested = functools.reduce(jnp.add, [counts for _, counts in exchanges])
        is_dropped = jnp.concatenate([own.position for own in queues]) < 0
        routing_weights = jnp.where(is_dropped, 0, router.weigh(logits, chosen))

    wi = varying(parameters.wi, x.dtype)
    wo = varying(parameters.wo, x.dtype)
    wi_bias = None
    if parameters.wi_bias is not None:
        wi_bias = varying(parameters.wi_bias, accumulator_dtype).reshape(plan.local_experts, -1)
    y = run_experts(experts, queues, ExpertOperands(rows, routing_weights, wi, wo, wi_bias))

    with experts.scope("routing"):
        if parameters.wo_bias is not None:
            weight_of_expert = jnp.where(one_hot(chosen, router.experts), routing_weights[..., None], 0).sum(1)
            wo_bias = collectives.all_gather(varying(parameters.wo_bias, accumulator_dtype), 0)
            y = (y + jnp.dot(weight_of_expert, wo_bias, precision="highest")).astype(y.dtype)
        aux_loss = None
        if router.aux_loss_coeff:
            shares = jnp.where(is_real[:, None], router.shares(logits), 0).sum(0)
            counts = requested[collectives.rank()].astype(accumulator_dtype)
            shares, counts = jax.lax.psum(jnp.stack([shares, counts]), plan.token_axes)
            aux_loss = router.aux_loss(shares, counts)
        peers = collectives.group.size
        received = requested.reshape(peers, peers, -1)[:, collectives.rank()].sum(dtype=jnp.int32)
    y = with_checkpoint_names(as_dot_result(y.reshape(x.shape)), experts.checkpoint_names.output)
    return y, aux_loss, received.reshape(1, 1)
