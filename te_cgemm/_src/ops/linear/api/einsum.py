"""A stand-in for `jnp.einsum`, for models whose projections are written with it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import opt_einsum
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.core import arguments
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.ops.linear.api.hook import (
    CollectiveDotGeneral,
    ResultSpec,
    collective_dot_general,
    is_own_dot,
    own_dot,
    stateless_set,
)
from te_cgemm._src.ops.linear.api.operands import OperandDims


def collective_einsum(
    op: CollectiveOp,
    *,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    transpose_batch_sequence: bool = False,
) -> "CollectiveEinsum":
    """Return a stand-in for `jnp.einsum` on an input and its weights, in either order.

    It also suits `nnx.Einsum(einsum_op=)`. Each letter must stand in exactly two of the input, the weights and the
    result, in any order. An ellipsis marks its operand as the input. In all else it is like
    :func:`collective_dot_general`.

    Args:
        op: The collective to hide behind the GEMM.
        input_axes, kernel_axes: A logical axis name, or None, for each dim of that operand. If the operands differ in
            their number of dims, these also settle which is which.
        transpose_batch_sequence: Whether the input's sequence comes before its batch.
    """
    hook = collective_dot_general(
        op, input_axes=input_axes, kernel_axes=kernel_axes, transpose_batch_sequence=transpose_batch_sequence
    )
    return CollectiveEinsum(hook)


@public_in("te_cgemm")
@dataclass(frozen=True)
class CollectiveEinsum:
    hook: CollectiveDotGeneral

    def __call__(
        self,
        subscripts: str,
        /,
        *operands: jax.Array,
        optimize: Any = "auto",
        precision: PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        if not isinstance(subscripts, str) or len(operands) != 2:
            raise TypeError(
                "collective_einsum takes a string of subscripts and two operands. Use jnp.einsum for others."
            )
        op = self.hook.op_for(*operands, out_sharding)
        quantizers = stateless_set()
        options: dict[str, Any] = {"precision": precision, "preferred_element_type": preferred_element_type}
        einsum = partial(jnp.einsum, subscripts, *operands, **options, out_sharding=out_sharding)
        if self.hook.is_intercepted(*operands, out_sharding):
            return einsum()
        if is_own_dot(op, quantizers, out_sharding):
            return own_dot(op, einsum)
        terms, output = _parse(subscripts, operands)
        if not _is_projection(terms, output, operands):
            raise ValueError(
                f"{subscripts!r} is not a projection: each letter must stand once in exactly two of the operands and "
                "the result, with one size, and some letter must be summed. Use jnp.einsum for it."
            )
        written = subscripts.partition("->")[0].split(",")
        lhs, rhs = (_dims_of(term, text, output) for term, text in zip(terms, written, strict=True))
        x_index = self.hook.index_of_input(op, lhs, rhs)
        weights_index = 1 - x_index
        x = arguments.floating(f"operands[{x_index}]", operands[x_index])
        weights = arguments.floating(f"operands[{weights_index}]", operands[weights_index])
        x_term, weights_term = terms[x_index], terms[weights_index]
        summed = [letter for letter in x_term if letter in weights_term]
        tokens = [letter for letter in x_term if letter in output]
        features = [letter for letter in weights_term if letter in output]
        hook = self.hook
        names = hook.kernel_axes
        if names and len(names) == weights.ndim:
            # The hook takes the names of the contracted dims first.
            hook = replace(hook, kernel_axes=tuple(names[weights_term.index(letter)] for letter in summed + features))
        order = [(tokens + features).index(letter) for letter in output]
        result = ResultSpec(order, precision, preferred_element_type, out_sharding)
        dims = tuple(map(x_term.index, summed)), tuple(map(weights_term.index, summed))
        return hook.multiply(op, quantizers, x, weights, dims, result)


def _parse(subscripts: str, operands: tuple[jax.Array, ...]) -> tuple[list[str], str]:
    """Return the letters of each operand and of the result, with any ellipsis spelled out."""
    shapes = [(1,) * jnp.ndim(operand) for operand in operands]  # Only the number of dims matters.
    _, parsed = opt_einsum.contract_path(subscripts, *shapes, shapes=True)
    return parsed.input_subscripts.split(","), parsed.output_subscript


def _dims_of(term: str, written: str, output: str) -> OperandDims:
    contracted = tuple(dim for dim, letter in enumerate(term) if letter not in output)
    return OperandDims(len(term), contracted, ends_the_result=output[-1:] in term, has_ellipsis="..." in written)


def _is_projection(terms: list[str], output: str, operands: tuple[jax.Array, ...]) -> bool:
    letters_with_sizes: set[tuple[str, int]] = set()
    for term, operand in zip(terms, operands, strict=True):
        letters_with_sizes.update(zip(term, jnp.shape(operand), strict=True))
    letters = set("".join(terms))
    stand_in_two = all(sorted(part.count(letter) for part in (*terms, output)) == [0, 1, 1] for letter in letters)
    have_one_size = len(letters_with_sizes) == len(letters)
    return stand_in_two and have_one_size and len(letters) > len(output)
