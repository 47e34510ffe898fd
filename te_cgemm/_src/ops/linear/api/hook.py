"""A stand-in for `lax.dot_general`, for the `dot_general=` of stock Flax layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import DotDimensionNumbers, PrecisionLike
from jax.typing import DTypeLike

from te_cgemm._src.compat.interception import interceptor, interceptor_of_this_layer
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.pickles import public_in
from te_cgemm._src.core import arguments
from te_cgemm._src.core.call import FallbackReason, Product
from te_cgemm._src.core.collective_op import CollectiveOp, require_op
from te_cgemm._src.core.dispatch import is_off, leave_to_xla
from te_cgemm._src.core.layout import Layout, from_spec
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.core.remat import as_layer_result
from te_cgemm._src.fp8.recipes import DelayedScaling, Float8CurrentScaling, current_recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set
from te_cgemm._src.ops.linear.api.arguments import make_projection
from te_cgemm._src.ops.linear.api.dense import contract_inner_dims
from te_cgemm._src.ops.linear.api.operands import OperandDims, index_of_input
from te_cgemm._src.ops.linear.project import project
from te_cgemm._src.ops.linear.projection import Settings

_NAMES = ("rhs", "", "kernel_axes")


def collective_dot_general(
    op: CollectiveOp,
    *,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    transpose_batch_sequence: bool = False,
) -> "CollectiveDotGeneral":
    """Return a stand-in for `lax.dot_general`, to pass as the `dot_general=` of a stock Flax layer.

    It has the layouts and errors of :func:`dense`, and takes no batch dims. With no mesh it has no collective.
    Inside :func:`autocast` it uses FP8. It cannot hold the state of delayed scaling, so under that recipe it scales as
    current scaling does. To keep the state, use :func:`te_cgemm.flax.make_dot_general_cls`.

    The operands may come in either order: the manual says how the input is told from the weights. For a model that is
    written with einsum, use :func:`collective_einsum`. Where a library such as qwix intercepts the layer's dot, the
    hook hands it that dot, and hides no transfer.

    Args:
        op: The collective to hide behind the GEMM.
        input_axes, kernel_axes, transpose_batch_sequence: As for :func:`dense`. `kernel_axes` names the contracted
            dims first.
    """
    return CollectiveDotGeneral(
        require_op("op", op), _hashable(kernel_axes), transpose_batch_sequence, _hashable(input_axes)
    )


def _hashable(names: LogicalAxes) -> LogicalAxes:
    """Return the names as a tuple. A string is kept, so that the layer refuses it when it is called."""
    if not names or isinstance(names, str):
        return names
    return tuple(names)


class ResultSpec(NamedTuple):
    """What a caller asks of a product."""

    order: Sequence[int]  # Its dims, as indices into the tokens' dims followed by the features'.
    precision: PrecisionLike
    dtype: DTypeLike | None
    sharding: Any

    @property
    def layout(self) -> Layout | None:
        """The layout that `sharding` asks for, before the dims are put in `order`."""
        if self.sharding is None:
            return None
        asked = from_spec(getattr(self.sharding, "spec", self.sharding), len(self.order))
        return tuple(asked[self.order.index(dim)] for dim in range(len(asked)))


@public_in("te_cgemm")
@dataclass(frozen=True)
class CollectiveDotGeneral:
    """The hook. Equal arguments give equal hooks, so that modules compare equal and jit does not retrace."""

    op: CollectiveOp
    kernel_axes: LogicalAxes
    sequence_first: bool
    input_axes: LogicalAxes = None

    def __call__(
        self,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: DotDimensionNumbers,
        precision: PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        operands = lhs, rhs, dimension_numbers, precision, preferred_element_type
        if self.is_intercepted(lhs, rhs, out_sharding):
            return jax.lax.dot_general(*operands, out_sharding=out_sharding)
        return self.apply(stateless_set(), *operands, out_sharding)

    def apply_for_a_module(self, quantizers: QuantizerSet, *operands: Any, **options: Any) -> jax.Array:
        """Apply a hook that is a module of its own, in which no library would find the layer's rule or weights."""
        if library := interceptor():
            raise NotImplementedError(
                f"{library} intercepts dot_general, and cannot see into a hook from make_dot_general_cls. Use "
                "te_cgemm.collective_dot_general."
            )
        return self.apply(quantizers, *operands, **options)

    def apply(
        self,
        quantizers: QuantizerSet,
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: DotDimensionNumbers,
        precision: PrecisionLike = None,
        preferred_element_type: DTypeLike | None = None,
        out_sharding: Any = None,
    ) -> jax.Array:
        op = self.op_for(lhs, rhs, out_sharding)
        operands = lhs, rhs, dimension_numbers, precision, preferred_element_type
        if is_own_dot(op, quantizers, out_sharding):
            return own_dot(op, partial(jax.lax.dot_general, *operands, out_sharding=out_sharding))
        contracting_dims, batch_dims = dimension_numbers
        if any(map(len, batch_dims)):
            raise ValueError(
                f"dimension_numbers={dimension_numbers} has batch dims, which {'FP8' if op.is_none else op} lacks. "
                "Use lax.dot_general for this product."
            )
        lhs = arguments.floating("lhs", lhs)
        rhs = arguments.floating("rhs", rhs)
        lhs_dims, rhs_dims = arguments.contraction(contracting_dims, ("lhs", lhs.shape), ("rhs", rhs.shape))
        order = list(range(lhs.ndim + rhs.ndim - 2 * len(lhs_dims)))
        of_lhs = OperandDims(lhs.ndim, lhs_dims, ends_the_result=False)
        of_rhs = OperandDims(rhs.ndim, rhs_dims, ends_the_result=True)
        if self.index_of_input(op, of_lhs, of_rhs) == 1:
            lhs, rhs = rhs, lhs
            lhs_dims, rhs_dims = rhs_dims, lhs_dims
            token_ndim = lhs.ndim - len(lhs_dims)
            order = order[token_ndim:] + order[:token_ndim]
        result = ResultSpec(order, precision, preferred_element_type, out_sharding)
        return self.multiply(op, quantizers, lhs, rhs, (lhs_dims, rhs_dims), result)

    def op_for(self, lhs: jax.Array, rhs: jax.Array, out_sharding: Any) -> CollectiveOp:
        # Flax initializes on dummy inputs with no mesh. Sharded inputs with no mesh are a mistake, and raise later.
        is_sharded = isinstance(lhs, jax.Array) and jax.typeof(lhs).sharding.mesh.size > 1
        is_local = ambient_mesh() is None and not is_sharded
        return CollectiveOp.NONE if is_local or _is_left_unsummed(out_sharding) else self.op

    def index_of_input(self, op: CollectiveOp, lhs: OperandDims, rhs: OperandDims) -> int:
        return index_of_input(lhs, rhs, op, (self.input_axes, self.kernel_axes))

    def is_intercepted(self, lhs: jax.Array, rhs: Any, out_sharding: Any) -> bool:
        """Return whether another library must get the caller's own dot. It may pass weights of its own type."""
        if not (library := interceptor_of_this_layer()):
            return False
        if current_recipe():
            raise NotImplementedError(
                f"{library} intercepts this layer's dot, which then cannot run in FP8. Call the layer inside "
                "autocast(enabled=False)."
            )
        op = self.op_for(lhs, rhs, out_sharding)
        if not op.is_none:
            remedy = f"Only layers that {library} leaves alone are overlapped."
            reason = FallbackReason(f"{library} intercepts its dot", remedy)
            leave_to_xla(reason, [Product(op.value, rhs.shape)], lhs.shape[:-1])
        return True

    def multiply(
        self,
        op: CollectiveOp,
        quantizers: QuantizerSet,
        x: jax.Array,
        weights: jax.Array,
        dims: tuple[arguments.Dims, arguments.Dims],
        result: ResultSpec,
    ) -> jax.Array:
        """Return the product. `dims` are the contracted dims of `x` and those of `weights`, paired in order."""
        if _is_left_unsummed(result.sharding):
            raise NotImplementedError("FP8 cannot leave its result unreduced. Call this layer in autocast(False).")
        x_dims, weights_dims = dims
        input_layout = arguments.layout_of("input_axes", self.input_axes, x.ndim, op)
        if input_layout:
            token_dims = [dim for dim in range(x.ndim) if dim not in x_dims]
            input_layout = tuple(input_layout[dim] for dim in (*token_dims, *x_dims))
        x = arguments.cast(x, jnp.promote_types(x.dtype, weights.dtype))
        x, weights = contract_inner_dims(x, weights, x_dims, weights_dims)
        out_dtype = None if result.dtype is None else jnp.dtype(result.dtype)
        precision = tuple(result.precision) if isinstance(result.precision, list) else result.precision
        settings = Settings(op, len(x_dims), self.sequence_first, input_layout, precision, out_dtype)
        projection = make_projection(_NAMES, settings, weights, None, self.kernel_axes, quantizers, result.layout)
        return project(x, replace(projection, is_hook=True)).transpose(result.order)


def is_own_dot(op: CollectiveOp, quantizers: QuantizerSet, out_sharding: Any) -> bool:
    """Return whether a hook has nothing to add to the dot that it stands in for."""
    mesh = ambient_mesh()
    needs_a_layout = bool(mesh and mesh.explicit_axes) and out_sharding is None  # JAX would refuse that dot.
    return not quantizers and (op.is_none or (is_off() and not needs_a_layout))


def own_dot(op: CollectiveOp, dot: Callable[[], jax.Array]) -> jax.Array:
    """Return the dot's result. Remat's policies still know a layer that is turned off by it."""
    return dot() if op.is_none else as_layer_result(dot())


def _is_left_unsummed(sharding: Any) -> bool:
    """Return whether the caller will add up the devices' terms itself, which leaves no collective to hide."""
    spec = getattr(sharding, "spec", sharding)
    return bool(getattr(spec, "unreduced", None))


def stateless_set() -> QuantizerSet:
    """Return the quantizers of the enclosing `autocast`, for a caller that has no place for delayed scaling's state."""
    recipe = current_recipe()
    if isinstance(recipe, DelayedScaling):
        recipe = Float8CurrentScaling(fp8_format=recipe.fp8_format)
    return make_set(recipe, lambda name, initial: initial)
