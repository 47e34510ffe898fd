"""A stand-in for `lax.dot_general`, for the `dot_general=` of stock Flax layers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.fp8.recipes import DelayedScaling, current_recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set, noop_quantizer_set
from te_cgemm._src.linear.project import project
from te_cgemm._src.linear.projection import Settings
from te_cgemm._src.ops import arguments
from te_cgemm._src.ops.dense import contract_inner_dims
from te_cgemm._src.partition.collectives import CollectiveOp, require_op
from te_cgemm._src.partition.layout import Layout, from_spec
from te_cgemm._src.partition.logical import LogicalAxes

_NAMES = ("rhs", "", "kernel_axes")


def collective_dot_general(
    op: CollectiveOp,
    *,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    transpose_batch_sequence: bool = False,
) -> "CollectiveDotGeneral":
    """A stand-in for `lax.dot_general`, to pass as the `dot_general=` of a stock Flax layer.

    It has the layouts and errors of :func:`dense`, and takes no batch dims. With no mesh it has no collective.
    Inside :func:`autocast` it uses FP8. It cannot hold the state of delayed scaling, so with that recipe it warns and
    does not quantize: use :func:`te_cgemm.flax.make_dot_general_cls` then.

    The input is the operand whose last dims are contracted. If both are such, it is the one with more dims, and else
    the first. For a model that is written with einsum, use :func:`collective_einsum`.

    Args:
        op: The collective to hide behind the GEMM.
        input_axes, kernel_axes, transpose_batch_sequence: As for :func:`dense`. `kernel_axes` names the contracted
            dims first.
    """
    input_axes, kernel_axes = (
        each if isinstance(each, str) else each and tuple(each) for each in (input_axes, kernel_axes)
    )
    return CollectiveDotGeneral(require_op("op", op), kernel_axes, transpose_batch_sequence, input_axes)


class Result(NamedTuple):
    """What a caller asks of a product."""

    order: Sequence[int]  # Its dims, as places among the tokens' dims followed by the features'.
    precision: Any
    dtype: Any
    sharding: Any

    @property
    def layout(self) -> Layout | None:
        """That of `sharding`, before the dims are put in order."""
        if self.sharding is None:
            return None
        asked = from_spec(getattr(self.sharding, "spec", self.sharding), len(self.order))
        return tuple(asked[self.order.index(dim)] for dim in range(len(asked)))


@dataclass(frozen=True)
class CollectiveDotGeneral:
    """Equal for equal arguments, so that modules that hold it compare equal and jit does not retrace."""

    op: CollectiveOp
    kernel_axes: LogicalAxes
    sequence_first: bool
    input_axes: LogicalAxes = None

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        quantizers = stateless_set(lhs, rhs, is_projection=not any(map(len, dimension_numbers[1])))
        return self.apply(quantizers, lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding)

    def apply(
        self,
        quantizers: QuantizerSet,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        op = self.op_for(lhs, rhs, out_sharding)
        if op.is_none and not quantizers:
            return jax.lax.dot_general(
                lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding
            )
        contracting_dims, batch_dims = dimension_numbers
        if any(map(len, batch_dims)):
            raise ValueError(
                f"dimension_numbers={dimension_numbers} has batch dims, which {'FP8' if op.is_none else op} lacks. "
                "Use lax.dot_general."
            )
        lhs, rhs = arguments.floating("lhs", lhs), arguments.floating("rhs", rhs)
        lhs_dims, rhs_dims = arguments.contraction(contracting_dims, ("lhs", lhs.shape), ("rhs", rhs.shape))
        order = list(range(lhs.ndim + rhs.ndim - 2 * len(lhs_dims)))
        if self._likeness_to_input(rhs, rhs_dims) > self._likeness_to_input(lhs, lhs_dims):
            tokens = rhs.ndim - len(rhs_dims)
            lhs, rhs, lhs_dims, rhs_dims, order = rhs, lhs, rhs_dims, lhs_dims, order[tokens:] + order[:tokens]
        result = Result(order, precision, preferred_element_type, out_sharding)
        return self.multiply(op, quantizers, lhs, rhs, (lhs_dims, rhs_dims), result)

    def op_for(self, lhs: jax.Array, rhs: jax.Array, out_sharding: Any) -> CollectiveOp:
        # Flax initializes on dummy inputs with no mesh. Sharded inputs with no mesh are a mistake, and raise later.
        is_local = ambient_mesh() is None and jax.typeof(lhs).sharding.mesh.size <= 1
        return CollectiveOp.NONE if is_local or _is_left_unsummed(out_sharding) else self.op

    def fits_ranks(self, x: jax.Array) -> int:
        """Above zero if the number of logical axes says that `x` is the input, and below if it is the weights."""
        as_input, as_weights = (
            bool(each) and len(each or ()) == x.ndim for each in (self.input_axes, self.kernel_axes)
        )
        return as_input - as_weights

    def multiply(
        self, op: CollectiveOp, quantizers: QuantizerSet, x: jax.Array, weights: jax.Array, dims: Any, result: Result
    ) -> jax.Array:
        """`dims` are the contracted ones of `x` and of `weights`, in pairs."""
        if _is_left_unsummed(result.sharding):
            raise NotImplementedError("FP8 cannot leave its result unreduced. Call this layer in autocast(False).")
        named = arguments.layout_of("input_axes", self.input_axes, x.ndim, op)
        named = named and tuple(named[dim] for dim in (*sorted({*range(x.ndim)} - {*dims[0]}), *dims[0]))
        x, weights = contract_inner_dims(arguments.cast(x, jnp.promote_types(x.dtype, weights.dtype)), weights, *dims)
        out_dtype = None if result.dtype is None else jnp.dtype(result.dtype)
        precision = tuple(result.precision) if isinstance(result.precision, list) else result.precision
        settings = Settings(op, len(dims[0]), self.sequence_first, named, precision, out_dtype)
        projection = arguments.projection(_NAMES, settings, weights, None, self.kernel_axes, quantizers, result.layout)
        return project(x, projection).transpose(result.order)

    def _likeness_to_input(self, operand: jax.Array, contracted: Sequence[int]) -> tuple[int, bool, int]:
        tokens = operand.ndim - len(contracted)
        contracts_last = min(contracted) == tokens
        return self.fits_ranks(operand), contracts_last, tokens * contracts_last


def _is_left_unsummed(sharding: Any) -> bool:
    """The caller will add up the devices' terms itself, so there is no collective to hide."""
    return bool(getattr(getattr(sharding, "spec", sharding), "unreduced", None))


def stateless_set(lhs: jax.Array, rhs: jax.Array, is_projection: bool) -> QuantizerSet:
    if (recipe := current_recipe()) is None:
        return noop_quantizer_set
    if isinstance(recipe, DelayedScaling):
        reason = "it cannot hold the state of DelayedScaling. Use make_dot_general_cls, or Float8CurrentScaling"
    elif not is_projection or not all(jnp.issubdtype(each.dtype, jnp.floating) for each in (lhs, rhs)):
        reason = "this dot has batch dims, or operands that are not floating-point. Use lax.dot_general for it"
    else:
        return make_set(recipe, lambda name, initial: initial)
    warnings.warn(f"collective_dot_general runs without FP8, because {reason}.", stacklevel=3)
    return noop_quantizer_set
