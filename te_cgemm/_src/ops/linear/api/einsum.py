"""A stand-in for `jnp.einsum`, for models whose projections are written with it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import opt_einsum

from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.core import arguments
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.ops.linear.api.hook import CollectiveDotGeneral, Result, collective_dot_general, stateless_set
from te_cgemm._src.ops.linear.api.operands import Operand


def collective_einsum(
    op: CollectiveOp,
    *,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    transpose_batch_sequence: bool = False,
) -> "CollectiveEinsum":
    """A stand-in for `jnp.einsum` on an input and its weights, in either order. It also suits `nnx.Einsum(einsum_op=)`.

    Each letter must stand in exactly two of the input, the weights and the result, in any order. An ellipsis
    marks its operand as the input. In all else it is like :func:`collective_dot_general`.

    Args:
        op: The collective to hide behind the GEMM.
        input_axes, kernel_axes: A logical axis name, or None, for each dim of that operand. If the operands differ in
            their number of dims, these also settle which is which.
        transpose_batch_sequence: Whether the input's sequence comes before its batch.
    """
    options = {"input_axes": input_axes, "kernel_axes": kernel_axes}
    return CollectiveEinsum(collective_dot_general(op, **options, transpose_batch_sequence=transpose_batch_sequence))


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
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        if not isinstance(subscripts, str) or len(operands) != 2:
            raise TypeError(
                "collective_einsum takes a string of subscripts and two operands. Use jnp.einsum for others."
            )
        op, quantizers = self.hook.op_for(*operands, out_sharding), stateless_set()
        if self.hook.is_intercepted(*operands, out_sharding) or (op.is_none and not quantizers):
            options = {"precision": precision, "preferred_element_type": preferred_element_type}
            return jnp.einsum(subscripts, *operands, **options, out_sharding=out_sharding)
        terms, output = _parse(subscripts, operands)
        if not _is_projection(terms, output, operands):
            raise ValueError(
                f"{subscripts!r} is not a projection: each letter must stand once in exactly two of the operands and "
                "the result, with one size, and some letter must be summed. Use jnp.einsum for it."
            )
        written = subscripts.partition("->")[0].split(",")
        first = self.hook.index_of_input(op, *(_described(*pair, output) for pair in zip(terms, written, strict=True)))
        x, weights = (arguments.floating(f"operands[{i}]", operands[i]) for i in (first, 1 - first))
        of_x, of_weights = terms[first], terms[1 - first]
        summed = [each for each in of_x if each in of_weights]
        tokens, features = ([each for each in term if each in output] for term in (of_x, of_weights))
        hook, names = self.hook, self.hook.kernel_axes
        if names and len(names) == weights.ndim:
            hook = replace(hook, kernel_axes=tuple(names[of_weights.index(each)] for each in summed + features))
        result = Result(list(map((tokens + features).index, output)), precision, preferred_element_type, out_sharding)
        dims = [tuple(map(term.index, summed)) for term in (of_x, of_weights)]
        return hook.multiply(op, quantizers, x, weights, dims, result)


def _parse(subscripts: str, operands: tuple[Any, ...]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with any ellipsis spelled out. Only the ranks matter to that."""
    _, parsed = opt_einsum.contract_path(subscripts, *((1,) * jnp.ndim(each) for each in operands), shapes=True)
    return parsed.input_subscripts.split(","), parsed.output_subscript


def _described(term: str, written: str, output: str) -> Operand:
    contracted = tuple(dim for dim, letter in enumerate(term) if letter not in output)
    return Operand(len(term), contracted, output[-1:] in term, "..." in written)


def _is_projection(terms: list[str], output: str, operands: tuple[Any, ...]) -> bool:
    sizes = {
        pair
        for term, operand in zip(terms, operands, strict=True)
        for pair in zip(term, jnp.shape(operand), strict=True)
    }
    letters = set("".join(terms))
    twice = all(sorted(part.count(each) for part in (*terms, output)) == [0, 1, 1] for each in letters)
    return twice and len(sizes) == len(letters) > len(output)
