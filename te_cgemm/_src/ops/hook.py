"""A stand-in for `lax.dot_general`, for the `dot_general=` of stock Flax layers."""

import warnings
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config import contexts
from te_cgemm._src.fp8.recipes import DelayedScaling, Recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set, noop_quantizer_set
from te_cgemm._src.linear.project import project
from te_cgemm._src.linear.projection import Settings
from te_cgemm._src.ops import arguments
from te_cgemm._src.ops.dense import contract_inner_dims
from te_cgemm._src.partition.collectives import CollectiveOp, require_op
from te_cgemm._src.partition.layout import from_spec
from te_cgemm._src.partition.logical import LogicalAxes

_NAMES = ("rhs", "", "kernel_axes")


def collective_dot_general(
    op: CollectiveOp, *, kernel_axes: LogicalAxes = None, transpose_batch_sequence: bool = False
) -> "CollectiveDotGeneral":
    """A stand-in for `lax.dot_general`, to pass as the `dot_general=` of a stock Flax layer.

    It has the layouts and errors of :func:`dense`, and takes no batch dims. With no mesh it has no collective.
    Inside :func:`autocast` it uses FP8. It cannot hold the state of delayed scaling, so with that recipe it warns and
    does not quantize: use :func:`te_cgemm.flax.make_dot_general_cls` then.

    Args:
        op: The collective to hide behind the GEMM.
        kernel_axes, transpose_batch_sequence: As for :func:`dense`.
    """
    return CollectiveDotGeneral(require_op("op", op), kernel_axes and tuple(kernel_axes), transpose_batch_sequence)


@dataclass(frozen=True)
class CollectiveDotGeneral:
    """Equal for equal arguments, so that modules that hold it compare equal and jit does not retrace."""

    op: CollectiveOp
    kernel_axes: LogicalAxes
    sequence_first: bool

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
        quantizers = _stateless_set(contexts.recipe.value, lhs, rhs, dimension_numbers)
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
        # Flax initializes on dummy inputs with no mesh. Sharded inputs with no mesh are a mistake, and raise below.
        is_local = ambient_mesh() is None and jax.typeof(lhs).sharding.mesh.size <= 1
        op = CollectiveOp.NONE if is_local else self.op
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
        dims = arguments.contraction(contracting_dims, ("lhs", lhs.shape), ("rhs", rhs.shape))
        lhs, rhs = contract_inner_dims(arguments.cast(lhs, jnp.promote_types(lhs.dtype, rhs.dtype)), rhs, *dims)
        count = len(dims[0])
        ndim = lhs.ndim + rhs.ndim - 2 * count
        wanted = None if out_sharding is None else from_spec(getattr(out_sharding, "spec", out_sharding), ndim)
        out_dtype = None if preferred_element_type is None else jnp.dtype(preferred_element_type)
        precision = tuple(precision) if isinstance(precision, list) else precision
        settings = Settings(op, count, self.sequence_first, None, precision, out_dtype)
        return project(lhs, arguments.projection(_NAMES, settings, rhs, None, self.kernel_axes, quantizers, wanted))


def _stateless_set(recipe: Recipe | None, lhs: jax.Array, rhs: jax.Array, dimension_numbers: Any) -> QuantizerSet:
    if recipe is None:
        return noop_quantizer_set
    if isinstance(recipe, DelayedScaling):
        reason = "it cannot hold the state of DelayedScaling. Use make_dot_general_cls, or Float8CurrentScaling"
    elif any(map(len, dimension_numbers[1])) or not all(
        jnp.issubdtype(each.dtype, jnp.floating) for each in (lhs, rhs)
    ):
        reason = "this dot has batch dims, or operands that are not floating-point. Use lax.dot_general for it"
    else:
        return make_set(recipe, lambda name, initial: initial)
    warnings.warn(f"collective_dot_general runs without FP8, because {reason}.", stacklevel=3)
    return noop_quantizer_set
