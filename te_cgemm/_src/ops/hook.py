"""A stand-in for `lax.dot_general`, for the `dot_general=` of stock Flax layers."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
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

    It has the layouts and errors of :func:`dense`, and takes no batch dims. With no mesh it is the plain one.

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
        # Flax initializes on dummy inputs with no mesh. Sharded inputs with no mesh are a mistake, and raise below.
        is_local = ambient_mesh() is None and jax.typeof(lhs).sharding.mesh.size <= 1
        if self.op.is_none or is_local:
            return jax.lax.dot_general(
                lhs, rhs, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding
            )
        contracting_dims, batch_dims = dimension_numbers
        if any(map(len, batch_dims)):
            raise ValueError(
                f"dimension_numbers={dimension_numbers} has batch dims, which {self.op} lacks. Use lax.dot_general."
            )
        lhs, rhs = arguments.floating("lhs", lhs), arguments.floating("rhs", rhs)
        dims = arguments.contraction(contracting_dims, ("lhs", lhs.shape), ("rhs", rhs.shape))
        lhs, rhs = contract_inner_dims(arguments.cast(lhs, jnp.promote_types(lhs.dtype, rhs.dtype)), rhs, *dims)
        count = len(dims[0])
        ndim = lhs.ndim + rhs.ndim - 2 * count
        wanted = None if out_sharding is None else from_spec(getattr(out_sharding, "spec", out_sharding), ndim)
        out_dtype = None if preferred_element_type is None else jnp.dtype(preferred_element_type)
        precision = tuple(precision) if isinstance(precision, list) else precision
        settings = Settings(self.op, count, self.sequence_first, None, precision, out_dtype)
        return project(lhs, arguments.projection(_NAMES, settings, rhs, axes=self.kernel_axes, output_layout=wanted))
