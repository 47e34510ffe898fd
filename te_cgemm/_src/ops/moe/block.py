"""The router and the experts on every device of a plan, each by itself and the two together."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.core.layout import axes_in
from te_cgemm._src.core.remat import as_dot_result
from te_cgemm._src.core.shard_map import REPLICATED, Sharded, on_shards
from te_cgemm._src.ops.moe.exchange import Exchange
from te_cgemm._src.ops.moe.pipeline import ExpertOperands
from te_cgemm._src.ops.moe.plan import ExpertPlan, RoutingPlan
from te_cgemm._src.ops.moe.routing import Routing, TopKRouter, one_hot, router_logits
from te_cgemm._src.ops.moe.rule import Experts, run_experts, with_checkpoint_names

# The output, the auxiliary loss or None, and [devices, 1], the number of assignments that were routed to each device.
MoeResults = tuple[jax.Array, jax.Array | None, jax.Array]
Varying = Callable[[jax.Array, DTypeLike], jax.Array]


class ExpertParameters(NamedTuple):
    """The experts' arrays, or their layouts. A bias may be None."""

    wi: Any  # One array with the gate and the other half side by side, or one for each.
    wo: Any
    wi_bias: Any  # [experts, 2, ffn]
    wo_bias: Any


@partial(jax.jit, static_argnums=(0, 1))
def route(
    router: TopKRouter, plan: RoutingPlan, logits: jax.Array, is_real: jax.Array, bias: jax.Array | None
) -> Routing:
    def on_device(logits: jax.Array, is_real: jax.Array, bias: jax.Array | None) -> Routing:
        varying = _varying(plan, (logits, is_real, bias))
        dtype = jnp.promote_types(logits.dtype, jnp.float32)
        rows = jnp.where(is_real[..., None], varying(logits, dtype), 0).reshape(-1, router.experts)
        routing = _route(router, plan, rows, varying(is_real, bool), None if bias is None else varying(bias, dtype), ())
        indices, weights = (array.reshape(*is_real.shape, -1) for array in routing[:2])
        return routing._replace(indices=indices, weights=weights)

    rows = _rows(plan)
    outputs = Routing(rows, rows, REPLICATED, REPLICATED)  # type: ignore[arg-type]
    return on_shards(plan, on_device, (rows, _mask(plan), Sharded(((),))), outputs)(logits, is_real, bias)


@partial(jax.jit, static_argnums=0)
def apply(
    experts: Experts, x: jax.Array, indices: jax.Array, weights: jax.Array, parameters: ExpertParameters
) -> jax.Array:
    plan = experts.plan

    def on_device(x: jax.Array, indices: jax.Array, weights: jax.Array, parameters: ExpertParameters) -> jax.Array:
        varying = _varying(plan, (x, indices, weights, parameters))
        chosen = with_checkpoint_names(varying(indices, jnp.int32).reshape(-1, plan.per_token), _all_names(experts))
        is_unknown = chosen >= plan.experts
        rows = varying(x, x.dtype).reshape(-1, plan.hidden)
        if experts.up_quantizers:  # A token that goes nowhere must not set the scale.
            rows = jnp.where((chosen >= 0).any(1, keepdims=True), rows, 0)
        weights = varying(weights, jnp.promote_types(x.dtype, jnp.float32)).reshape(chosen.shape)
        y, _ = _apply(experts, varying, rows, jnp.where(is_unknown, -1, chosen), weights, parameters)
        return _as_output(experts, jnp.where(is_unknown.any(1, keepdims=True), jnp.nan, y), x.shape)

    rows = _rows(plan)
    inputs = (rows, _rows(plan, pad_with=-1), rows, _layouts(plan, parameters))
    return on_shards(plan, on_device, inputs, rows)(x, indices, weights, parameters)


@partial(jax.jit, static_argnums=(0, 1))
def route_and_apply(
    router: TopKRouter,
    experts: Experts,
    x: jax.Array,
    is_real: jax.Array,
    gate: jax.Array,
    bias: jax.Array | None,
    parameters: ExpertParameters,
) -> tuple[MoeResults, jax.Array]:
    """Return the results of `moe`, and the number of tokens for each expert."""
    plan = experts.plan

    def on_device(
        x: jax.Array, is_real: jax.Array, gate: jax.Array, bias: jax.Array | None, parameters: ExpertParameters
    ) -> tuple[MoeResults, jax.Array]:
        varying = _varying(plan, (x, is_real, gate, bias, parameters))
        dtype = jnp.promote_types(x.dtype, jnp.float32)
        rows = varying(x, x.dtype).reshape(-1, plan.hidden)
        with experts.scope("routing"):
            logits = router_logits(rows, varying(gate, dtype), gate.dtype)
            bias = None if bias is None else varying(bias, dtype)
            routing = _route(router, plan, logits, varying(is_real, bool), bias, _all_names(experts))
        y, received = _apply(experts, varying, rows, routing.indices, routing.weights, parameters)
        aux_loss = routing.aux_loss if router.aux_loss_coeff else None
        return (_as_output(experts, y, x.shape), aux_loss, received.reshape(1, 1)), routing.tokens_per_expert

    device_axes = tuple(axis for axis in plan.mesh.axis_names if axis in axes_in(plan.tokens.layout))
    inputs = (_rows(plan), _mask(plan), Sharded(((), ())), Sharded(((),)), _layouts(plan, parameters))
    outputs = (_rows(plan), REPLICATED, Sharded((device_axes, ()))), REPLICATED
    return on_shards(plan, on_device, inputs, outputs)(x, is_real, gate, bias, parameters)


def _route(
    router: TopKRouter,
    plan: RoutingPlan,
    logits: jax.Array,
    is_real: jax.Array,
    bias: jax.Array | None,
    names: tuple[str, ...],
) -> Routing:
    """Route one device's tokens. `logits` and the results have them in rows, and `is_real` has their shape."""
    is_real_row = is_real.reshape(-1, 1)
    chosen = with_checkpoint_names(router.choose(logits, bias), names)
    weights = jnp.where(is_real_row, router.weigh(logits, chosen), 0)
    chosen = jnp.where(is_real_row, chosen, -1)
    by_sequence = (len(is_real) if router.balances_sequences else 1, -1, router.experts)
    counts = one_hot(chosen, router.experts).sum(1, dtype=jnp.int32).reshape(by_sequence).sum(1, dtype=jnp.int32)
    shares = jnp.where(is_real_row, router.shares(logits), 0).reshape(by_sequence).sum(1)
    across = plan.batch_axes if router.balances_sequences else ()
    within = tuple(axis for axis in plan.token_axes if axis not in across)
    shares, totals = jax.lax.psum(jnp.stack([shares, counts.astype(shares.dtype)]), within)
    # Only sequences that have a real token count towards the mean.
    terms = jnp.stack([jax.vmap(router.aux_loss)(shares, totals).sum(), totals.any(1).sum(dtype=shares.dtype)])
    loss, sequences = jax.lax.psum(terms, across)
    tokens_per_expert = jax.lax.psum(counts.sum(0, dtype=jnp.int32), plan.token_axes)
    return Routing(chosen, weights, tokens_per_expert, loss / jnp.maximum(sequences, 1))


def _apply(
    experts: Experts,
    varying: Varying,
    rows: jax.Array,
    chosen: jax.Array,
    weights: jax.Array,
    parameters: ExpertParameters,
) -> tuple[jax.Array, jax.Array]:
    """Return one device's rows of the output, and the number of assignments that were routed to it."""
    plan = experts.plan
    with experts.scope("routing"):
        exchanges = [Exchange.of(plan, experts.buffers, experts.collectives, part) for part in plan.by_exchange(chosen)]
        weights = jnp.where(is_kept := jnp.concatenate([exchange.is_kept for exchange in exchanges]), weights, 0)
    wi = tuple(varying(matrices, rows.dtype) for matrices in parameters.wi)
    wi_bias = None
    if parameters.wi_bias is not None:
        stacked = varying(parameters.wi_bias, weights.dtype).reshape(plan.local_experts, len(wi), -1)
        wi_bias = jnp.unstack(stacked, axis=1)
    y = run_experts(experts, exchanges, ExpertOperands(rows, weights, wi, varying(parameters.wo, rows.dtype), wi_bias))
    if parameters.wo_bias is not None:
        with experts.scope("routing"):
            factors = is_kept.astype(weights.dtype) if experts.weighs_inputs else weights
            factor_of_expert = jnp.where(one_hot(chosen, plan.experts), factors[..., None], 0).sum(1)
            wo_bias = experts.collectives.all_gather(varying(parameters.wo_bias, weights.dtype), 0)
            y = (y + jnp.dot(factor_of_expert, wo_bias, precision="highest")).astype(y.dtype)
    return y, jnp.stack([exchange.received for exchange in exchanges]).sum(dtype=jnp.int32)


def _varying(plan: RoutingPlan, operands: Any) -> Varying:
    """Return a function that casts an array and then lets it vary, so that its gradient is summed in that dtype."""
    axes = set(plan.token_axes).union(*map(varying_axes, jax.tree.leaves(operands)))
    return lambda array, dtype: vary_over(array.astype(dtype), axes)


def _all_names(experts: Experts) -> tuple[str, ...]:
    """Pieces that remat has saved fit only the choice that made them, so that is saved under each of their names."""
    return tuple(itertools.chain(*experts.checkpoint_names))


def _as_output(experts: Experts, rows: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return with_checkpoint_names(as_dot_result(rows.reshape(shape)), experts.checkpoint_names.output)


def _rows(plan: RoutingPlan, pad_with: int = 0) -> Sharded:
    return Sharded((*plan.tokens.layout, ()), pad_with)


def _mask(plan: RoutingPlan) -> Sharded:
    return Sharded(plan.tokens.layout, pad_with=False)


def _layouts(plan: ExpertPlan, parameters: ExpertParameters) -> ExpertParameters:
    ep_axes = plan.group.axes
    wi = (Sharded(plan.wi_layout),) * len(parameters.wi)
    return ExpertParameters(wi, Sharded(plan.wo_layout), Sharded((ep_axes, (), ())), Sharded((ep_axes, ())))
