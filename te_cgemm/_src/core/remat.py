"""How the policies of `jax.checkpoint` know a layer's result."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import checkpoint_policies
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# It lowers to nothing. A `checkpoint_name` would too, but policies that save all names but some would save it.
_result = Primitive("te_cgemm_result")
_result.def_impl(lambda y: y)
_result.def_abstract_eval(lambda y: y)
mlir.register_lowering(_result, lambda context, y: [y])
ad.deflinear2(_result, lambda cotangent, y: [cotangent])
ad.primitive_jvps[_result] = lambda primals, tangents: (_result.bind(*primals), *tangents)
batching.defvectorized(_result)


def as_layer_result(y: jax.Array) -> jax.Array:
    """Mark `y` for `te_gemms_saveable`."""
    return _result.bind(y)


def as_dot_result(y: jax.Array) -> jax.Array:
    """Mark `y` also for the policies that save dots, so that they save the finished result and not the chunks."""
    one = jnp.ones((), y.dtype)  # XLA removes the product with it.
    return as_layer_result(jax.lax.dot_general(y, one, (((), ()), ((), ())), "highest"))


def te_gemms_saveable(*step: Any, **settings: Any) -> bool:
    """A policy that saves the results of this library's GEMMs, and nothing else.

    Args:
        step, settings: A primitive with its operands' types, and its parameters, as JAX passes them.
    """
    return step[0] is _result


dots_and_te_gemms_with_no_batch_dims = checkpoint_policies.dots_with_no_batch_dims_saveable
checkpoint_dots_and_te_gemms = checkpoint_policies.dots_saveable
