"""What a precision means to an FP8 GEMM: the tensor cores' own short sums, or sums that are moved to float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax.lax import DotAlgorithmPreset, Precision

from te_cgemm._src.config.environment import Variable

_FAST = (None, Precision.DEFAULT, "default", "bfloat16", "fastest", DotAlgorithmPreset.DEFAULT)
_PRECISE = (Precision.HIGH, Precision.HIGHEST, "high", "highest", "tensorfloat32", "bfloat16_3x", "float32")
_ALGORITHMS = {"ANY_F8_ANY_F8_F32_FAST_ACCUM": Precision.DEFAULT, "ANY_F8_ANY_F8_F32": Precision.HIGHEST}
# Inside `exact_float32`, JAX's default precision as it was outside.
_users_default = jax.make_user_context(None)


def fp8_precision(asked: Any) -> Precision:
    """Return the precision of both passes, from a call's `precision`, or else from JAX's default and TE's variable."""
    if asked is None:
        default = _users_default.value or jax.config.jax_default_matmul_precision
        # JAX's default is meant for all dots, so an algorithm for wider operands is taken to ask for precise sums.
        is_fast = _as_fp8_precision(default) is Precision.DEFAULT and not Variable.PRECISE_FP8_SUMS.is_on()
        return Precision.DEFAULT if is_fast else Precision.HIGHEST
    by_operand = asked if isinstance(asked, tuple) else (asked,)
    found = [_as_fp8_precision(precision) for precision in by_operand]
    if None in found:
        raise ValueError(
            f'precision={asked!r} does not fit FP8 operands. Pass "default" for fast sums or "highest" for precise '
            "ones, or call this layer inside autocast(enabled=False)."
        )
    return Precision.HIGHEST if Precision.HIGHEST in found else Precision.DEFAULT


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep a GPU from rounding float32 operands to 10 bits, for checks. FP8 GEMMs stay as they are in training."""
    default = _users_default.value or jax.config.jax_default_matmul_precision or "default"
    with _users_default(default), jax.default_matmul_precision("highest"):
        yield


def _as_fp8_precision(precision: Any) -> Precision | None:
    """Return `DEFAULT` for fast sums, `HIGHEST` for precise ones, or None if this does not fit FP8 operands."""
    if precision in _FAST:
        return Precision.DEFAULT
    if precision in _PRECISE:
        return Precision.HIGHEST
    return _ALGORITHMS.get(getattr(precision, "name", precision))
