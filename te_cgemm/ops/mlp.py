"""Two dense layers with an activation between them."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from te_cgemm import _compat
from te_cgemm.collectives import CollectiveOp
from te_cgemm.layout import Layout, constrain
from te_cgemm.ops import fp8_limits
from te_cgemm.ops.activation import Activation, Function
from te_cgemm.ops.arguments import require_tokens_and_features
from te_cgemm.ops.linear import Projection, Settings, known_layout, operands_of, project, weight_request
from te_cgemm.ops.manual import is_nested
from te_cgemm.ops.rule import Kernels, Product, multiply
from te_cgemm.ops.sharded import Biases, Quantizers, add_bias, run_on_shards
from te_cgemm.plan import make_plan
from te_cgemm.selection.choice import Strategy, choose

GATHER, SCATTER = CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER
Between = Function | None


@dataclass(frozen=True)
class Mlp:
    """An MLP without its arrays. The kernels are (hidden, activations, ffn) and (ffn, hidden)."""

    activation: Activation
    ops: tuple[CollectiveOp, CollectiveOp]
    checkpoint_names: tuple[str, str]
    sequence_first: bool
    input_layout: Layout | None
    inner_layout: Layout | None
    defers_kernel_grad: bool = False

    def __call__(self, x: jax.Array, up: Projection, down: Projection, between: Between = None) -> jax.Array:
        """`between`, such as dropout, is applied to the inner activation with its tokens in order."""
        up = dataclasses.replace(up, split_dim=2)
        y = self._fused(x, up, down) if self.ops == (GATHER, SCATTER) and between is None else None
        return checkpoint_name(self._in_two_steps(x, up, down, between) if y is None else y, self.checkpoint_names[1])

    def _in_two_steps(self, x: jax.Array, up: Projection, down: Projection, between: Between) -> jax.Array:
        layout = self.inner_layout
        up = dataclasses.replace(up, output_layout=layout and (*layout[:-1], (), layout[-1]))
        stacked = project(x, up, Settings(self.ops[0], 1, self.sequence_first, self.input_layout))
        inner = self.activation.of_stacked_dim(checkpoint_name(stacked, self.checkpoint_names[0]))
        down = dataclasses.replace(down, output_layout=known_layout(x, self.input_layout))
        return project(
            between(inner) if between else inner, down, Settings(self.ops[1], 1, self.sequence_first, layout)
        )

    def _fused(self, x: jax.Array, up: Projection, down: Projection) -> jax.Array | None:
        """None where the two layers cannot share one `shard_map`."""
        mesh = _compat.ambient_mesh()
        require_tokens_and_features(GATHER, x, up.kernel, 1)
        x = constrain(x, self.input_layout, mesh)
        requests = [weight_request(up, GATHER, 1, None), weight_request(down, SCATTER, 1, None)]
        hints = [hint and hint[:-1] for hint in (known_layout(x, self.input_layout), self.inner_layout)]
        plan = make_plan(mesh, x.shape[:-1], hints, self.sequence_first, requests, x.dtype)
        if is_nested(plan) or (plan.padding and down.quantizers):  # Padding's activations would enter the FP8 scale.
            return None
        for each in (up, down):
            fp8_limits.require_device(each.quantizers, mesh)
        plan = dataclasses.replace(plan, defers_kernel_grad=self.defers_kernel_grad)
        strategies = choose(plan, (up.quantizers, down.quantizers))
        return constrain(_collective(self, strategies, x, *operands_of(plan, (up, down))), self.input_layout, mesh)


@partial(jax.jit, static_argnums=(0, 1))
def _collective(mlp: Mlp, strategies: tuple[Strategy, ...], x: jax.Array, *operands: Any) -> jax.Array:
    plan = strategies[0].forward.plan
    up, down = (Product(strategy, (weight,)) for strategy, weight in zip(strategies, plan.weights, strict=True))

    def body(x: jax.Array, kernels: Kernels, biases: Biases, quantizers: Quantizers) -> list[jax.Array]:
        # The activation treats tokens alike, so they may be gathered in the order that needs no transpose.
        pieces = multiply(up, x.reshape(1, -1, x.shape[2]), kernels[:1], quantizers[0])
        pieces = tuple(checkpoint_name(add_bias(each, biases[0]), mlp.checkpoint_names[0]) for each in pieces)
        # Inside the rule its result is not saved. FP8 saves a small copy, and a user's function may hold parameters.
        if quantizers[1] or any(map(callable, mlp.activation.functions)):
            y = multiply(down, tuple(map(mlp.activation, pieces)), kernels[1:], quantizers[1])
        else:
            y = multiply(dataclasses.replace(down, activation=mlp.activation), pieces, kernels[1:], quantizers[1])
        return [add_bias(y, biases[1]).reshape(*x.shape[:2], -1)]

    return run_on_shards(plan, body, [1], x, *operands)[0]
