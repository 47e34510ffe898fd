"""The fence between two steps.

Unlike `optimization_barrier`, it lets JAX drop the operands that nothing reads. So remat recomputes only what it must.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from te_cgemm._src.core.primitives import lower_untyped


def fence(*arrays: jax.Array) -> list[jax.Array]:
    """Return the arrays, once all of them are ready."""
    return _fence.bind(*arrays) if arrays else []


def _only_what_is_read(is_read: Sequence[bool], *others: Any) -> tuple[Sequence[bool], JaxprEqn | None]:
    eqn = others[-1]  # Newer versions of JAX pass more before it.

    def kept(variables: Sequence[Any]) -> list[Any]:
        return [variable for variable, keep in zip(variables, is_read, strict=True) if keep]

    return is_read, eqn.replace(invars=kept(eqn.invars), outvars=kept(eqn.outvars)) if any(is_read) else None


def _refuse_to_differentiate(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "A function under te_cgemm.interleave has only first derivatives. Take a higher one of the function itself."
    )


def _barrier(*arrays: jax.Array) -> list[jax.Array]:
    return jax.lax.optimization_barrier(list(arrays))


_fence = Primitive("te_cgemm_fence")
_fence.multiple_results = True
_fence.def_impl(lambda *arrays: arrays)
_fence.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_fence, lambda context, *arrays: lower_untyped(_barrier, context, arrays))
batching.primitive_batchers[_fence] = lambda arrays, dims: (_fence.bind(*arrays), dims)
partial_eval.dce_rules[_fence] = _only_what_is_read  # type: ignore[assignment]
ad.primitive_jvps[_fence] = _refuse_to_differentiate
