"""An operand of a grouped GEMM, as it is or in FP8 with current scaling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.fp8.limits import require_device
from te_cgemm._src.fp8.quantizer import Amax, Quantizer, on_all_devices
from te_cgemm._src.fp8.recipes import Float8CurrentScaling
from te_cgemm._src.fp8.sets import QuantizerSet, require_set


class ScaledOperand(NamedTuple):
    values: jax.Array
    scale: jax.Array | None = None  # What FP8 values were multiplied by. Weights have one for each group.


def quantize_rows(quantizer: Quantizer | None, rows: jax.Array, travels: bool = False) -> ScaledOperand:
    """Quantize rows with one scale. With `travels` they will be sent on, so all devices use the same scale."""
    if quantizer is None:
        return ScaledOperand(rows)
    amax = Amax.of(rows).finite
    scale = quantizer.scale_for(on_all_devices(amax) if travels else amax)
    return ScaledOperand(quantizer.cast(rows, scale), scale)


def quantize_weights(quantizer: Quantizer | None, weights: jax.Array) -> ScaledOperand:
    """Quantize weights with a scale for each group."""
    if quantizer is None:
        return ScaledOperand(weights)
    scale = quantizer.scale_for(Amax.of(weights, (1, 2)).finite)
    return ScaledOperand(quantizer.cast(weights, scale[:, None, None]), scale)


def dequantized(rows: ScaledOperand, dtype: DTypeLike) -> jax.Array:
    if rows.scale is None:
        return rows.values.astype(dtype)
    return (rows.values.astype(jnp.float32) / rows.scale).astype(dtype)


def require_current_scaling(argument: str, value: object) -> QuantizerSet:
    """Return a user's quantizer set, if a grouped GEMM can use it."""
    quantizers = require_set(argument, value)
    for quantizer in quantizers.all() if quantizers else ():
        if not isinstance(quantizer.recipe, Float8CurrentScaling):
            raise NotImplementedError(
                f"{argument} is for {type(quantizer.recipe).__name__}, which grouped GEMMs lack. Use "
                "Float8CurrentScaling for this layer, or turn FP8 off for it."
            )
    require_device(quantizers, ambient_mesh())
    return quantizers
