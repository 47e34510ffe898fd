"""Running a plan: choose its backends, then take each product through the derivative rule on every device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from te_cgemm._src.fp8.limits import require_blocks_in_shards
from te_cgemm._src.fp8.uses import shared
from te_cgemm._src.linear.activation import Activation, Function
from te_cgemm._src.linear.manual import map_remaining_axes
from te_cgemm._src.linear.projection import Projection
from te_cgemm._src.linear.relay import Relay, relay_for
from te_cgemm._src.linear.rule import Product, multiply
from te_cgemm._src.linear.sharded import Biases, Quantizers, Results, add_bias, run_on_shards, spec_within
from te_cgemm._src.partition.layout import constrain, dividing, impose, retype, without
from te_cgemm._src.partition.plan import Plan
from te_cgemm._src.partition.weights import Weights, split_features
from te_cgemm._src.selection.choice import Strategy, choose
from te_cgemm._src.selection.known import crosses_hosts


@dataclass(frozen=True)
class Joint:
    """What lies between the two layers of an MLP."""

    activation: Activation
    name: str  # Of the activation's input, for remat's policies.
    dropout: Function | None = None  # It needs the tokens in order, so it runs only on the whole array.

    @property
    def suits_shards(self) -> bool:
        return not self.dropout and self.activation.is_elementwise

    def on_whole(self, stacked: jax.Array) -> jax.Array:
        inner = self.activation.of_stacked_dim(checkpoint_name(stacked, self.name))
        return self.dropout(inner) if self.dropout else inner

    def on_shards(self, stacked: jax.Array, plan: Plan) -> jax.Array:
        """Between two plain dots. Unless both of its sides keep their layouts, XLA may gather the weights instead."""
        layout = dividing(plan.output_layout(plan.weights[0]), stacked.shape, plan.mesh)
        in_spec, out_spec = spec_within(plan, layout), spec_within(plan, (*layout[:-2], layout[-1]))

        def activate(shard: jax.Array) -> jax.Array:
            return self.activation(shard.reshape(*shard.shape[:-2], -1))

        stacked = retype(checkpoint_name(stacked, self.name), layout, plan.mesh)
        return map_remaining_axes(plan, activate, (in_spec,), out_spec)(stacked)


def run(
    plan: Plan,
    x: jax.Array,
    projections: Sequence[Projection],
    plainly: Callable[[], Sequence[jax.Array]],
    joint: Joint | None = None,
) -> list[jax.Array]:
    """The results of the projections that make up the plan's last product. `plainly` gives them by plain dots."""
    mesh, quantizers, last = plan.mesh, [each.quantizers for each in projections], plan.products[-1]
    require_blocks_in_shards(plan, quantizers)
    relay = relay_for(plan, (x, [(each.weights, each.bias) for each in projections]))
    plan = replace(plan, in_relay=bool(relay), dp_crosses_hosts=crosses_hosts(plan.dp_axes, mesh))
    # A plain dot has no part in a relay, no use for gathered weights, and no place in a user's shard_map.
    is_bound = relay or mesh.manual_axes or any(quantizers)
    is_bound = is_bound or any(each.weights.gathered is not None for each in projections)
    if strategies := choose(plan, quantizers[: len(plan.products)], may_decline=not is_bound):
        results = _on_backends(strategies, joint, x, projections, relay)
    else:  # Callers rely on the layouts, whichever way the layer runs.
        results = [impose(y, plan.output_layout(each), mesh) for y, each in zip(plainly(), last, strict=True)]
    # Heads that were split apart are made whole: XLA gives attention a wrong key gradient when it does that by itself.
    outputs = [
        impose(y, without(plan.output_layout(each), plan.group.axes), mesh) if each.splits_heads_apart else y
        for y, each in zip(results, last, strict=True)
    ]
    return [constrain(y, each.output_layout, mesh) for y, each in zip(outputs, projections[-len(last) :], strict=True)]


def _on_backends(
    strategies: tuple[Strategy, ...],
    joint: Joint | None,
    x: jax.Array,
    projections: Sequence[Projection],
    relay: Relay | None,
) -> Sequence[jax.Array]:
    plan = strategies[0].forward.plan
    # The plan's layout, since the named one may have the sequence whole, which would gather it once more.
    x = constrain(x, projections[0].settings.input_layout and plan.input_layout(plan.weights[0]), plan.mesh)
    # The plan imposes its own layout anyway, and a scan would save a copy of weights that have a constraint.
    weights = [
        each.weights.for_input(x, None if each.weights_layout == planned.layout else each.weights_layout, plan.mesh)
        for each, planned in zip(projections, plan.weights, strict=True)
    ]
    biases, quantizers = [each.bias for each in projections], [each.quantizers for each in projections]
    results, baton = _collective(strategies, joint, x, weights, biases, quantizers, relay and relay.baton)
    if relay:
        relay.baton = baton
    return results


@partial(jax.jit, static_argnums=(0, 1))
def _collective(strategies: tuple[Strategy, ...], joint: Joint | None, *operands: Any) -> Results:
    plan = strategies[0].forward.plan
    products = [Product(*each) for each in zip(strategies, plan.products, strict=True)]

    def body(x: jax.Array, weights: tuple[Weights, ...], biases: Biases, quantizers: Quantizers, baton: Any) -> Results:
        last, count = products[-1], len(products[-1].weights)
        value: Any = x if last.gathers else (x,)
        if joint:
            # The activation treats tokens alike, so they may be gathered in the order that needs no transpose.
            value, _ = multiply(products[0], x.reshape(1, -1, x.shape[2]), weights[:1], quantizers[0])
            value = tuple(checkpoint_name(add_bias(each, biases[0]), joint.name) for each in value)
            # The rule does not save its result. FP8 saves a small copy, and a user's function may hold parameters.
            if quantizers[1] or any(map(callable, joint.activation.functions)):
                value = tuple(map(joint.activation, value))
            else:
                last = replace(last, activation=joint.activation)
        y, baton = multiply(last, value, weights[-count:], shared(quantizers[-count:]), baton)
        results = map(add_bias, split_features(plan, last.weights, y[0] if last.gathers else y), biases[-count:])
        return [each.reshape(x.shape[0], -1, each.shape[2]) for each in results], baton

    return run_on_shards(plan, body, *operands)
