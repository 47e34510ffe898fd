"""What `dense`, `gemm` and the layers share, once the contracting dims are last in x and first in each kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from te_cgemm import _compat
from te_cgemm.collectives import CollectiveOp
from te_cgemm.layout import Layout, constrain, impose, typed_layout, without
from te_cgemm.ops import fp8_limits
from te_cgemm.ops.arguments import require_tokens_and_features
from te_cgemm.ops.kernels import Kernel, split_features
from te_cgemm.ops.reference import plain_dense
from te_cgemm.ops.rule import Kernels, Product, multiply
from te_cgemm.ops.sharded import Biases, Quantizers, add_bias, run_on_shards
from te_cgemm.ops.shared_gather import intercept
from te_cgemm.plan import Plan, WeightRequest, make_plan
from te_cgemm.quantization.sets import QuantizerSet, noop_quantizer_set
from te_cgemm.selection.choice import Strategy, choose


@dataclass(frozen=True)
class Projection:
    """A kernel and bias, with the layouts that the caller's logical axes give the kernel and the output."""

    argument: str
    kernel: jax.Array
    bias: jax.Array | None = None
    kernel_layout: Layout | None = None
    output_layout: Layout | None = None
    quantizers: QuantizerSet = noop_quantizer_set
    split_dim: int | None = None  # The only dim of the kernel that TPSP may split.
    gathered: jax.Array | None = None  # The kernel, if it has been prefetched.


@dataclass(frozen=True)
class Settings:
    """What layers that share a gather must have in common."""

    op: CollectiveOp
    contracting: int = 1
    sequence_first: bool = False
    input_layout: Layout | None = None
    precision: Any = None
    out_dtype: Any = None


def project(x: jax.Array, projection: Projection, settings: Settings) -> jax.Array:
    mesh, contracting = _compat.ambient_mesh(), settings.contracting
    fp8_limits.require_device(projection.quantizers, mesh)
    if settings.op.is_all_gather:
        return intercept(x, settings, projection, partial(_project_all, x, settings))
    if settings.op.is_reduce_scatter:
        return _project_all(x, settings, [projection])[0]
    x, kernel = constrain(x, settings.input_layout, mesh), constrain(projection.kernel, projection.kernel_layout, mesh)
    lengths = (x.shape[max(0, x.ndim - contracting - 1)], x.shape[-1], kernel.shape[-1])
    fp8_limits.require_blocks(projection.quantizers, lengths, "in this call")
    y = plain_dense(x, kernel, projection.bias, contracting, projection.output_layout, mesh, projection.quantizers)
    return constrain(y, projection.output_layout, mesh)


def _project_all(x: jax.Array, settings: Settings, projections: Sequence[Projection]) -> list[jax.Array]:
    mesh, op, contracting = _compat.ambient_mesh(), settings.op, settings.contracting
    for each in projections:
        require_tokens_and_features(op, x, each.kernel, contracting)
    x, token_ndim = constrain(x, settings.input_layout, mesh), x.ndim - contracting
    x_hint = known_layout(x, settings.input_layout)
    plan = make_plan(
        mesh,
        x.shape[:token_ndim],
        [hint and hint[:token_ndim] for hint in (x_hint, projections[0].output_layout)],
        settings.sequence_first,
        [weight_request(each, op, contracting, x_hint) for each in projections],
        x.dtype,
        settings.precision,
        settings.out_dtype,
    )
    results = _collective(choose(plan, [projections[0].quantizers])[0], x, *operands_of(plan, projections))
    # Such heads are made whole again: XLA gives attention a wrong key gradient when it has to do that by itself.
    outputs = [
        impose(y, without(plan.output_layout(weight), plan.group.axes), plan.mesh) if weight.splits_heads_apart else y
        for y, weight in zip(results, plan.weights, strict=True)
    ]
    return [constrain(y, each.output_layout, mesh) for y, each in zip(outputs, projections, strict=True)]


def operands_of(plan: Plan, projections: Sequence[Projection]) -> tuple[list[Kernel], Biases, Quantizers]:
    quantizers = [each.quantizers for each in projections]
    fp8_limits.require_blocks_in_shards(plan, quantizers)
    kernels = [Kernel(constrain(each.kernel, each.kernel_layout, plan.mesh), each.gathered) for each in projections]
    return kernels, [each.bias for each in projections], quantizers


def known_layout(array: jax.Array, named: Layout | None) -> Layout | None:
    typed = typed_layout(array)
    return named or (typed if any(typed) else None)


def weight_request(projection: Projection, op: CollectiveOp, contracting: int, x_hint: Layout | None) -> WeightRequest:
    """The kernel's own layout says best which dim TPSP splits. The wide activation's is the next best."""
    kernel, output = projection.kernel, projection.output_layout
    features = kernel.ndim - contracting
    if op.is_all_gather:
        from_activation = output and ((),) * contracting + output[-features:]
    else:
        from_activation = x_hint and x_hint[-contracting:] + ((),) * features
    hints = (known_layout(kernel, projection.kernel_layout), from_activation)
    return WeightRequest(projection.argument, op, kernel.shape, contracting, hints, projection.split_dim)


@partial(jax.jit, static_argnums=0)
def _collective(strategy: Strategy, x: jax.Array, *operands: Any) -> tuple[jax.Array, ...]:
    plan = strategy.forward.plan
    product = Product(strategy, plan.weights)

    def body(x: jax.Array, kernels: Kernels, biases: Biases, quantizers: Quantizers) -> list[jax.Array]:
        y = multiply(product, x if product.gathers else (x,), kernels, quantizers[0])
        return list(map(add_bias, split_features(plan, plan.weights, y[0] if product.gathers else y), biases))

    return run_on_shards(plan, body, range(len(plan.weights)), x, *operands)
