"""The one derivative rule, for every backend, both collectives and every FP8 recipe.

It saves the input and the weights before any gather, and the input before any activation. With one FP8 scale for each
tensor, it saves their FP8 copies.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax

from te_cgemm._src.backends.base import Backend
from te_cgemm._src.backends.fences import after
from te_cgemm._src.backends.fp8 import Scales, gemms_for
from te_cgemm._src.backends.marks import Scope
from te_cgemm._src.compat.variance import varying_axes
from te_cgemm._src.fp8.quantizer import on_all_devices
from te_cgemm._src.fp8.sets import QuantizerSet
from te_cgemm._src.linear.activation import Activation
from te_cgemm._src.linear.relay import Baton
from te_cgemm._src.linear.remat import as_dot_result
from te_cgemm._src.partition.plan import WeightsPlan
from te_cgemm._src.partition.weights import Weights, to_gradients, to_matrix
from te_cgemm._src.selection.choice import Strategy

Arrays = tuple[Weights, ...]


@dataclass(frozen=True)
class Product:
    """One collective and its GEMM. Several weights lie side by side and share the collective."""

    strategy: Strategy
    weights: tuple[WeightsPlan, ...]
    activation: Activation | None = None  # Applied to the input first. Not with FP8.

    @property
    def gathers(self) -> bool:
        return self.weights[0].op.is_all_gather

    def scope(self, backend: Backend, direction: str) -> Any:
        return jax.named_scope(str(Scope(backend.name, self.weights[0].op.value, direction)))

    def activated(self, x: Any) -> Any:
        return x if self.activation is None else jax.tree.map(self.activation.without_remat, x)

    def activated_again(self, x: Any) -> tuple[Any, Any]:
        """Return the GEMM's input for the backward pass, and the function that takes its gradient back to `x`."""
        if self.activation is None:
            return x, lambda dx: (dx,)
        return jax.vjp(partial(jax.tree.map, self.activation), x)

    def matrix(self, x: Any, weights: Arrays) -> jax.Array:
        return to_matrix(self.strategy.backward.plan, self.weights, weights, _varying(x))


def multiply(
    product: Product, x: Any, weights: Arrays, quantizers: QuantizerSet, baton: Baton | None = None
) -> tuple[Any, Baton | None]:
    """Narrow to wide for all-gather, and wide to narrow for reduce-scatter."""
    return _with_rule(product, tuple(each.stored.dtype for each in weights), x, weights, quantizers, baton)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_rule(
    product: Product, stored_dtypes: Any, x: Any, weights: Arrays, quantizers: QuantizerSet, baton: Baton | None
) -> Any:
    y, _ = _multiply(product, x, weights, quantizers)
    return y, baton and baton.handed_on_with(y)


def _multiply(product: Product, x: Any, weights: Arrays, quantizers: QuantizerSet) -> tuple[Any, Any]:
    with product.scope(product.strategy.forward, "forward"):
        # A scan keeps a copy of what is saved, so float32 weights are saved in the narrower dtype of their GEMMs.
        weights = jax.tree.map(lambda each: each.astype(product.strategy.backward.plan.dtype), weights)
        amaxes, scales = _measure(quantizers, x=x, kernel=[each.stored for each in weights])
        backend = _quantizing(product.strategy.forward, quantizers, scales)
        x, weights = _compact(backend, "x", x), _compact(backend, "kernel", weights)
        inputs, matrix = product.activated(x), product.matrix(x, weights)
        operands = _encode(backend, "x", inputs, "forward"), _encode(backend, "kernel", matrix, "forward")
        if product.gathers:
            y = backend.gather_gemm(*operands, product.strategy.in_order)
        else:
            y = backend.gemm_scatter(*operands)  # type: ignore[assignment]
        y = backend.finished("x", y, product.strategy.forward.plan.dtype)
        stored = tuple(Weights(each.stored) for each in weights)
        return y, (_encode(backend, "x", x, "backward"), stored, quantizers, amaxes, scales)


def _forward(
    product: Product, stored_dtypes: Any, x: Any, weights: Arrays, quantizers: QuantizerSet, baton: Baton | None
) -> tuple[Any, Any]:
    y, saved = _multiply(product, x, weights, quantizers)
    return (jax.tree.map(as_dot_result, y), baton and baton.handed_on_with(y)), saved


def _backward(product: Product, stored_dtypes: Any, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    (x, weights, quantizers, amaxes, scales), (dy, baton) = saved, cotangents
    plan = product.strategy.backward.plan
    with product.scope(product.strategy.backward, "backward"):
        dy = jax.tree.map(lambda each: each.astype(plan.dtype), dy)
        dy_amax, dy_scale = _measure(quantizers, dgrad=dy)
        backend = _quantizing(product.strategy.backward, quantizers, scales | dy_scale)

        def summed(d_matrix: jax.Array) -> tuple[jax.Array, ...]:
            return to_gradients(plan, product.weights, weights, d_matrix.astype(backend.partial_dtype))

        backend = dataclasses.replace(backend, cover=baton and baton.cover, summed=summed)
        x = after(x, baton.link_free) if baton and product.gathers else x  # It is gathered again.
        grads = backend.gather_gemm_grads if product.gathers else backend.gemm_scatter_grads
        matrix = _encode(backend, "kernel", product.matrix(x, weights), "backward")
        inputs, through_activation = product.activated_again(x)
        dy = _encode(backend, "dgrad", _compact(backend, "dgrad", dy), "backward")
        d_inputs, d_matrix = grads(inputs, matrix, dy)
        sums = d_matrix if backend.sums_itself(product.gathers) else summed(d_matrix)
        if baton:
            d_inputs = after(d_inputs, baton.cover)
            baton = Baton(cover=after(baton.cover, d_matrix), link_free=after(baton.link_free, d_inputs))
        (dx,) = through_activation(backend.finished("dgrad", d_inputs, plan.dtype))
        d_weights = tuple(
            Weights(backend.gemms.finish(("x", "dgrad"), each).astype(dtype))
            for each, dtype in zip(sums, stored_dtypes, strict=True)
        )
    return dx, d_weights, _next_state(quantizers, amaxes | dy_amax), baton


def _measure(quantizers: QuantizerSet, **operands: Any) -> tuple[Scales, Scales]:
    """Return the largest magnitudes and the scales. All devices share them, so no result depends on the mesh."""
    if quantizers.x is None or quantizers.x.by_block:
        return {}, {}
    amaxes = on_all_devices({role: getattr(quantizers, role).measure(value) for role, value in operands.items()})
    scales = {role: getattr(quantizers, role).scale_for(amax.finite) for role, amax in amaxes.items()}
    return {role: amax.overall for role, amax in amaxes.items()}, scales


def _next_state(quantizers: QuantizerSet, amaxes: Scales) -> QuantizerSet:
    return dataclasses.replace(quantizers, **{role: getattr(quantizers, role).after(amaxes[role]) for role in amaxes})


def _quantizing(backend: Backend, quantizers: QuantizerSet, scales: Scales) -> Backend:
    gemms = gemms_for(backend.gemms, quantizers, scales)
    plan = dataclasses.replace(backend.plan, dtype=gemms.sums_dtype(backend.plan.dtype))
    return dataclasses.replace(backend, plan=plan, gemms=gemms)


def _compact(backend: Backend, role: str, value: Any) -> Any:
    return jax.tree.map(partial(backend.gemms.compact, role), value)


def _encode(backend: Backend, role: str, value: Any, purpose: str) -> Any:
    return jax.tree.map(lambda each: backend.gemms.encode(role, each, purpose), value)


def _varying(x: Any) -> frozenset[str]:
    return varying_axes(jax.tree.leaves(x)[0])


_with_rule.defvjp(_forward, _backward)
