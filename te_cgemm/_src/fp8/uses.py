"""What a call does with delayed scaling's state before it quantizes anything."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from te_cgemm._src.fp8.quantizer import Quantizer
from te_cgemm._src.fp8.sets import QuantizerSet

_FORGOTTEN = (
    "A layer with DelayedScaling is differentiated, but its FP8 state is not, so its scales will never change. Its "
    "gradients are scaled as in Float8CurrentScaling, and its inputs may be clipped. Differentiate with respect to "
    "the state too (te_cgemm.nnx.Fp8Meta in NNX, the state's collection in Linen, or the quantizer set) and apply it "
    "with te_cgemm.next_fp8_state. Or use Float8CurrentScaling, which has no state."
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Watched(Quantizer):
    """A scale that never learns from the gradient would round a small one to zero for ever."""

    is_forgotten: Any = None  # 0 or 1. It is a constant, so XLA compiles only one of the two scales.

    def scale_for(self, amax: jax.Array) -> jax.Array:
        current = Quantizer(self.recipe, self.q_dtype).scale_for(amax)
        return jnp.where(self.is_forgotten > 0, current, super().scale_for(amax))


def watched(quantizers: QuantizerSet, operands: Any) -> QuantizerSet:
    """The set, made to notice if `operands` are differentiated and its state is not."""
    own, scales = quantizers.dgrad, [each.scale for each in quantizers.all() if each.scale is not None]
    if own is None or not scales:
        return quantizers
    dgrad = _Watched(own.recipe, own.q_dtype, own.scale, own.amax_history, _is_forgotten(scales, operands))
    return dataclasses.replace(quantizers, dgrad=dgrad)


@jax.custom_jvp
def _is_forgotten(scales: Any, operands: Any) -> jax.Array:
    return jnp.float32(0)


def _look_at_tangents(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if forgotten := any(isinstance(each, SymbolicZero) for each in tangents[0]):
        warnings.warn(_FORGOTTEN, stacklevel=2)
    answer = jnp.float32(forgotten)
    return answer, SymbolicZero(jax.typeof(answer))


_is_forgotten.defjvp(_look_at_tangents, symbolic_zeros=True)


def shared(sets: Sequence[QuantizerSet]) -> QuantizerSet:
    """One set for layers that share a GEMM. Its scales clip none of their tensors, and each gets its next state."""
    return sets[0] if len(sets) == 1 or not jax.tree.leaves(sets) else _shared(tuple(sets))


@jax.custom_vjp
def _shared(sets: tuple[QuantizerSet, ...]) -> QuantizerSet:
    def merged(*quantizers: Quantizer) -> Quantizer:
        mended = [each.mended() for each in quantizers]
        largest = jax.tree.map(lambda *leaves: reduce(jnp.maximum, leaves), *mended)
        return dataclasses.replace(largest, scale=jnp.array([each.scale for each in mended]).min(0))

    return QuantizerSet(*map(merged, *(each.all() for each in sets)))


_shared.defvjp(lambda sets: (_shared(sets), [None] * len(sets)), lambda uses, state: ((state,) * len(uses),))
