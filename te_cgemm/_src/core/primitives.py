"""The backends' own JAX primitives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


def own_primitive(name: str, result_types: Callable[..., list[Any]], lower: Callable[..., Any]) -> Primitive:
    """Return a primitive for a kernel that is traced only when it is lowered. `vmap` runs it in a loop."""

    def one_at_a_time(operands: Sequence[jax.Array], dims: Sequence[int | None], **parameters: Any) -> tuple[Any, Any]:
        batched = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

        def bind_one(slices: dict[int, jax.Array]) -> list[jax.Array]:
            return primitive.bind(*(slices.get(i, operand) for i, operand in enumerate(operands)), **parameters)

        results = jax.lax.map(bind_one, batched)
        return results, [0] * len(results)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    primitive.def_impl(lambda *arrays, **parameters: jax.jit(partial(primitive.bind, **parameters))(*arrays))
    batching.primitive_batchers[primitive] = one_at_a_time
    mlir.register_lowering(primitive, lower)
    return primitive


def lower_untyped(run: Callable[..., list[jax.Array]], context: mlir.LoweringRuleContext, arrays: Any) -> Any:
    """Lower `run` on bare shapes and dtypes, because Pallas takes no array whose type varies over the mesh."""

    def untyped(avals: Sequence[Any]) -> list[jax.core.ShapedArray]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    context = context.replace(avals_in=untyped(context.avals_in), avals_out=untyped(context.avals_out))
    return mlir.lower_fun(run, multiple_results=True)(context, *arrays)
