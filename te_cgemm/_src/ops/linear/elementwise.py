"""Whether a user's function treats each entry alone, and so gives the same result on a shard as on the whole."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

_CALLS = "jit closed_call custom_jvp_call custom_vjp_call checkpoint remat2 name stop_gradient copy"
_ARITHMETIC = "add add_any sub mul div rem neg abs sign max min clamp floor ceil round square sqrt rsqrt cbrt pow"
_CURVES = "integer_pow exp exp2 expm1 log log1p logistic tanh erf erfc sin cos tan atan sinh cosh asinh"
_LOGIC = "eq ne lt le gt ge and or not xor select_n is_finite convert_element_type reduce_precision"
_ENTRY_BY_ENTRY = frozenset(f"{_CALLS} {_ARITHMETIC} {_CURVES} {_LOGIC}".split())


def is_elementwise(function: Callable[[jax.Array], jax.Array]) -> bool:
    """Return False if in doubt. The sizes are symbolic, so that a function that reads one cannot pass."""
    probe = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b, c"), jnp.float32)
    try:
        traced = jax.make_jaxpr(function)(probe)
    except Exception:  # If the fault is the function's own, it shows again on the real array.
        return False
    return all(jnp.ndim(const) == 0 for const in traced.consts) and _keeps_entries_apart(traced.jaxpr)


def _keeps_entries_apart(jaxpr: Jaxpr) -> bool:
    return all(map(_is_scalar, jaxpr.constvars)) and all(map(_is_harmless, jaxpr.eqns))


def _is_harmless(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name == "broadcast_in_dim":
        return _is_scalar(equation.invars[0])
    return name in _ENTRY_BY_ENTRY and all(map(_keeps_entries_apart, jaxprs_in_params(equation.params)))


def _is_scalar(variable: Any) -> bool:
    return bool(variable.aval.ndim == 0)
