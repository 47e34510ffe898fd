"""The derivative rule. JAX differentiates the function on the whole batch, and each pass is then split by itself.

So the layers' own rules apply unchanged: each weight is gathered once in a pass, and its gradient is summed once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad

from te_cgemm._src.core.halves import BatchDim
from te_cgemm._src.ops.interleave.forms import Form
from te_cgemm._src.ops.interleave.program import Program
from te_cgemm._src.ops.interleave.splitting import split_jaxpr

Function = Callable[..., Sequence[jax.Array]]


def in_turns(function: Function, primal: Program, batches: Sequence[BatchDim | None]) -> Function:
    """Return `function`, run in halves. `primal` is its program, and `batches` has an entry for each argument."""
    count = len(primal.outputs)

    def forward(*arguments: CustomVJPPrimal) -> tuple[list[jax.Array], Any]:
        values = [argument.value for argument in arguments]
        # A frozen weight gets no wgrad.
        trained = [
            index
            for index, argument in enumerate(arguments)
            if argument.perturbed and jnp.issubdtype(argument.value.dtype, jnp.inexact)
        ]
        trees = []

        def with_residuals(*values: jax.Array) -> list[jax.Array]:
            def of_trained(given: dict[int, jax.Array]) -> Sequence[jax.Array]:
                return function(*(given.get(index, value) for index, value in enumerate(values)))

            results, pull_back = jax.vjp(of_trained, {index: values[index] for index in trained})
            residuals, tree = jax.tree.flatten(pull_back)
            trees.append(tree)
            return [*results, *residuals]

        jaxpr = jax.make_jaxpr(with_residuals)(*values)
        split = split_jaxpr(jaxpr, list(map(Form, batches)), [Form()] * count)
        results = split.program(values)
        forms = [*map(Form, split.batches[:count]), *split.forms[count:]]
        pull_back = partial(_backward, trees[0], jaxpr.out_avals[count:], forms, len(values))
        return results[:count], jax.tree_util.Partial(pull_back, results[count:])

    wrapped = jax.custom_vjp(lambda *values: primal(values))
    wrapped.defvjp(forward, lambda pull_back, cotangents: pull_back(cotangents), symbolic_zeros=True)
    return wrapped


def _backward(
    tree: Any,
    residual_types: Sequence[Any],
    forms: Sequence[Form],
    arguments: int,
    residuals: Sequence[Any],
    cotangents: Sequence[Any],
) -> tuple[jax.Array | None, ...]:
    """Return the gradients. `forms` are those of the results, and then of the residuals."""
    given = {index: value for index, value in enumerate(cotangents) if not isinstance(value, SymbolicZero)}

    def gradients(given: dict[int, jax.Array], residuals: Sequence[jax.Array]) -> dict[int, jax.Array]:
        filled = [given[i] if i in given else _zeros(value.aval) for i, value in enumerate(cotangents)]
        return tree.unflatten(residuals)(filled)[0]

    jaxpr, types = jax.make_jaxpr(gradients, return_shape=True)(given, list(residual_types))
    inputs = [*(forms[index] for index in given), *forms[len(cotangents) :]]
    program = split_jaxpr(jaxpr, inputs, [Form()] * len(types)).program
    found = dict(zip(types, program([*given.values(), *residuals]), strict=True))
    return tuple(map(found.get, range(arguments)))


def _zeros(aval: Any) -> Any:
    return ad.instantiate_zeros(ad.Zero(aval))
