"""The whole block on every device of a plan: the router, the experts, and the sums over the batch."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import vary_if_reduced, vary_over, varying_axes
from te_cgemm._src.linear.manual import map_remaining_axes
from te_cgemm._src.linear.remat import as_dot_result
from te_cgemm._src.linear.sharded import pad_sequence, spec_within, unpad_sequence
from te_cgemm._src.moe.pipeline import Operands
from te_cgemm._src.moe.queues import Queues
from te_cgemm._src.moe.routing import Router, one_hot, router_logits
from te_cgemm._src.moe.rule import Experts, named, run_experts
from te_cgemm._src.partition.layout import axes_in, retype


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
    plan, is_real = experts.plan, jnp.ones(x.shape[:-1], bool)
    on_device = partial(_on_device, router, experts)
    if not plan.mapped_axes:
        return on_device(x, is_real, parameters)
    tokens, by_expert, spec = plan.tokens.layout, plan.group.axes, partial(spec_within, plan)
    layouts = Parameters(((), ()), *plan.weights, (by_expert, (), ()), (by_expert, ()), ((),))
    in_specs = spec((*tokens, ()), x), spec(tokens), Parameters._make(map(spec, layouts, parameters))
    by_device = tuple(axis for axis in plan.mesh.axis_names if axis in axes_in(tokens))
    mapped = map_remaining_axes(plan, on_device, in_specs, (spec((*tokens, ())), jax.P(), spec((by_device, ()))))
    typed = [
        each if each is None else retype(each, layout, plan.mesh)
        for each, layout in zip(parameters, layouts, strict=True)
    ]
    y, *rest = mapped(pad_sequence(plan, x, (*tokens, ())), pad_sequence(plan, is_real, tokens), Parameters(*typed))
    return unpad_sequence(plan, y, (*tokens, ())), *rest


def _on_device(router: Router, experts: Experts, x: jax.Array, is_real: jax.Array, given: Parameters) -> Any:
    plan, links, wide = experts.plan, experts.links, jnp.promote_types(x.dtype, jnp.float32)
    x, given = jax.tree.map(vary_if_reduced, (x, given))
    varying = set(plan.summed_axes).union(*map(varying_axes, jax.tree.leaves((x, given))))

    def own(array: jax.Array | None, dtype: Any) -> Any:
        """Its gradient is summed over the devices in this dtype."""
        return array if array is None else vary_over(array.astype(dtype), varying)

    rows, is_real = own(x, x.dtype).reshape(-1, x.shape[-1]), own(is_real, bool).ravel()
    with experts.scope("routing"):
        logits = router_logits(rows, own(given.gate, wide), given.gate.dtype)
        # Pieces that remat has saved fit only the choice that made them, and a near-tie could fall otherwise again.
        chosen = named(router.choose(logits, own(given.expert_bias, wide)), tuple(itertools.chain(*experts.names)))
        queues, asked = Queues.of(chosen, is_real, router.experts, plan.capacity, links)
        weights = jnp.where(queues.place < 0, 0, router.weigh(logits, chosen))
    matrices = own(given.wi, x.dtype), own(given.wo, x.dtype)
    bias = None if given.wi_bias is None else own(given.wi_bias, wide).reshape(plan.local_experts, -1)
    y = run_experts(experts, queues, Operands(rows, weights, *matrices, bias))
    with experts.scope("routing"):
        if given.wo_bias is not None:
            of_experts = jnp.where(one_hot(chosen, router.experts), weights[..., None], 0).sum(1)
            biases = links.gather(own(given.wo_bias, wide), 0)
            y = (y + jnp.dot(of_experts, biases, precision="highest")).astype(y.dtype)
        aux_loss = None
        if router.aux_loss_coeff:
            sums = jnp.where(is_real[:, None], router.shares(logits), 0).sum(0), asked[links.rank()].astype(wide)
            aux_loss = router.aux_loss(*jax.lax.psum(jnp.stack(sums), plan.summed_axes))
        received = asked.reshape(links.group.size, links.group.size, -1)[:, links.rank()].sum(dtype=jnp.int32)
    return named(as_dot_result(y.reshape(x.shape)), experts.names.output), aux_loss, received.reshape(1, 1)
