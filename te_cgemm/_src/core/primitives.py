"""The backends' own JAX primitives."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def own_primitive(name: str, result_types: Callable[..., list[Any]], lower: Callable[..., Any]) -> Primitive:
    """For a kernel that is traced only when it is lowered, and that `vmap` runs on one member of a batch at a time."""

    def one_at_a_time(operands: Any, dims: Any, **parameters: Any) -> tuple[Any, Any]:
        mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
        shared = dict(enumerate(operands))
        results = jax.lax.map(lambda one: primitive.bind(*(shared | one).values(), **parameters), mapped)
        return results, [0] * len(results)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    primitive.def_impl(lambda *arrays, **parameters: jax.jit(partial(primitive.bind, **parameters))(*arrays))
    batching.primitive_batchers[primitive] = one_at_a_time
    mlir.register_lowering(primitive, lower)
    return primitive


def lower_untyped(run: Callable[..., list[jax.Array]], context: Any, arrays: Any) -> Any:
    """Pallas takes no array that is marked as differing between devices."""

    def untyped(types: Any) -> list[Any]:
        return [jax.core.ShapedArray(each.shape, each.dtype) for each in types]

    context = context.replace(avals_in=untyped(context.avals_in), avals_out=untyped(context.avals_out))
    return mlir.lower_fun(run, multiple_results=True)(context, *arrays)
