"""An operand of a grouped GEMM, as it is or in FP8 with current scaling."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.fp8.quantizer import Amax, Quantizer, on_all_devices


class Operand(NamedTuple):
    values: jax.Array
    scale: jax.Array | None = None  # What they were multiplied by: one number, or for weights one for each group.


def of_rows(quantizer: Quantizer | None, rows: jax.Array, travels: bool = False) -> Operand:
    """Rows that will travel have the same scale on all devices."""
    if quantizer is None:
        return Operand(rows)
    amax = Amax.of(rows).finite
    scale = quantizer.scale_for(on_all_devices(amax) if travels else amax)
    return Operand(quantizer.cast(rows, scale), scale)


def of_weights(quantizer: Quantizer | None, weights: jax.Array) -> Operand:
    if quantizer is None:
        return Operand(weights)
    scale = quantizer.scale_for(Amax.of(weights, (1, 2)).finite)
    return Operand(quantizer.cast(weights, scale[:, None, None]), scale)


def widened(rows: Operand, dtype: Any) -> jax.Array:
    return (rows.values if rows.scale is None else rows.values.astype(jnp.float32) / rows.scale).astype(dtype)
