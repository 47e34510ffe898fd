"""What a call does with delayed scaling's state before it quantizes anything."""

import dataclasses
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.sets import QuantizerSet


def watched(quantizers: QuantizerSet, operands: Any) -> QuantizerSet:
    """Return the set without its history, if `operands` are differentiated and its state is not.

    Such a state never advances, while training moves the tensors away from it. With no history they are measured.
    """

    def watch(quantizer: Quantizer) -> Quantizer:
        if quantizer.amax_history is None:
            return quantizer
        history = quantizer.amax_history * _advances(quantizer.scale, operands)
        return dataclasses.replace(quantizer, amax_history=history)

    return QuantizerSet(*map(watch, quantizers.all()))


@jax.custom_jvp
def _advances(scale: jax.Array, operands: Any) -> jax.Array:
    """Return 0 if `operands` are differentiated and `scale` is not, and else 1."""
    return jnp.float32(1)


def _advances_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    scale_tangent, _ = tangents
    answer = jnp.float32(not isinstance(scale_tangent, SymbolicZero))
    return answer, SymbolicZero(jax.typeof(answer))


_advances.defjvp(_advances_jvp, symbolic_zeros=True)


def shared(sets: Sequence[QuantizerSet]) -> QuantizerSet:
    """Return one set for layers that share a GEMM.

    Its scales clip none of their tensors, and each layer gets its next state.
    """
    if len(sets) == 1 or not jax.tree.leaves(sets):
        return sets[0]
    return _shared(tuple(sets))


@jax.custom_vjp
def _shared(sets: tuple[QuantizerSet, ...]) -> QuantizerSet:
    def merged(*quantizers: Quantizer) -> Quantizer:
        mended = [quantizer.mended() for quantizer in quantizers]
        largest = jax.tree.map(lambda *leaves: reduce(jnp.maximum, leaves), *mended)
        all_have_a_history = jnp.array([quantizer.amax_history for quantizer in mended]).any(-1).all()
        scale = jnp.array([quantizer.scale for quantizer in mended]).min(0)
        return dataclasses.replace(largest, scale=scale, amax_history=largest.amax_history * all_have_a_history)

    by_role = zip(*(quantizers.all() for quantizers in sets), strict=True)
    return QuantizerSet(*(merged(*quantizers) for quantizers in by_role))


def _shared_fwd(sets: tuple[QuantizerSet, ...]) -> tuple[QuantizerSet, list[None]]:
    return _shared(sets), [None] * len(sets)  # The backward pass needs only the number of sets.


def _shared_bwd(placeholders: list[None], next_state: QuantizerSet) -> tuple[tuple[QuantizerSet, ...]]:
    return ((next_state,) * len(placeholders),)


_shared.defvjp(_shared_fwd, _shared_bwd)
