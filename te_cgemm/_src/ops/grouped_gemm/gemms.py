"""The two grouped products as JAX operations, on the Hopper kernels where they can run and else on the loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import DotAlgorithm, Precision
from jax.typing import DTypeLike

from te_cgemm._src.compat.compiling import multiplies_mixed_fp8
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.variance import vary_over, varying_axes
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.core.annotations import GroupedCostAnnotation
from te_cgemm._src.core.call import NO_COLLECTIVE, Product
from te_cgemm._src.core.dispatch import dispatch_to_backend
from te_cgemm._src.core.primitives import lower_untyped, own_primitive
from te_cgemm._src.fp8.precision import fp8_precision
from te_cgemm._src.fp8.quantizer import sums_dtype, unscaled
from te_cgemm._src.kernels.common.bounds import for_each_row
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import HEIGHT, TILE
from te_cgemm._src.ops.grouped_gemm import KERNEL, LOOP, loop
from te_cgemm._src.ops.grouped_gemm.call import GroupedCall
from te_cgemm._src.ops.grouped_gemm.operands import Operand, widened


class Load(NamedTuple):
    """What a call is expected to hold. Only the cost model reads it, because the real sizes are not in the program."""

    rows: float
    groups: float
    extra_tiles: float  # One where two groups meet, and half of one where the last ends.

    @staticmethod
    def even(rows: int, groups: int) -> "Load":
        return Load(rows, groups, groups - 0.5)

    def times(self, count: int) -> "Load":
        return Load(*(count * each for each in self))

    def of_multiply(self, depth: int, columns: int, itemsize: int, result_size: int) -> GroupedCostAnnotation:
        traffic = depth * (self.rows + self.groups * columns) * itemsize + self.rows * columns * result_size
        return self._mark(TILE, depth * columns, itemsize, traffic)

    def of_outer(self, depth: int, columns: int, itemsize: int, result_bytes: int) -> GroupedCostAnnotation:
        traffic = self.rows * (depth + columns) * itemsize + result_bytes
        return self._mark(HEIGHT, depth * columns, itemsize, traffic)

    def _mark(self, edge: int, entries: int, itemsize: int, traffic: float) -> GroupedCostAnnotation:
        computed = self.rows + self.extra_tiles * edge
        return GroupedCostAnnotation(
            round(2 * self.rows * entries), round(2 * computed * entries), 8 * itemsize, round(traffic)
        )


@dataclass(frozen=True)
class GroupedGemms:
    precision: Any
    on_kernels: bool

    @staticmethod
    def for_call(
        rows: int, weights_shape: tuple[int, ...], dtype: DTypeLike, precision: Any, in_fp8: bool
    ) -> "GroupedGemms":
        """Return the GEMMs that dispatch gives a layer with activations of this dtype."""
        call = GroupedCall(ambient_mesh(), (rows,), (Product(NO_COLLECTIVE, weights_shape),), jnp.dtype(dtype), in_fp8)
        on_kernels = dispatch_to_backend(call).name == KERNEL
        if in_fp8:
            return GroupedGemms(fp8_precision(precision), on_kernels)
        precision = precision or jax.config.jax_default_matmul_precision
        if on_kernels:
            _require_exact_sums(precision, dtype)
        return GroupedGemms(precision, on_kernels)

    def multiply(self, x: Operand, weights: Operand, bounds: Any, contracted: int, dtype: Any, load: Load) -> jax.Array:
        """Each row times its group's matrix, over that dim of [groups, ., .] weights. Padding gives zeros."""
        matrices, sums = weights.values, dtype if x.scale is None else sums_dtype(dtype)
        if x.scale is not None and contracted == 1:  # Tensor cores take FP8 only with the contracted dim last.
            matrices, contracted = matrices.mT, 2
        shape = len(x.values), matrices.shape[3 - contracted]
        itemsize = max(matrices.dtype.itemsize, 1 if self.precision is Precision.DEFAULT else 2)
        mark = load.of_multiply(x.values.shape[1], shape[1], itemsize, jnp.dtype(sums).itemsize)
        result = self._run([x.values, matrices, bounds], shape, sums, contracted, mark)
        if x.scale is None or weights.scale is None:
            return result
        return unscaled(result, x.scale, for_each_row(weights.scale, bounds, shape[0], 1)[:, None]).astype(dtype)

    def outer(self, terms: Sequence[tuple[Operand, Operand, jax.Array]], dtype: Any, load: Load) -> jax.Array:
        """[groups, ., .]: for each group, the sum over its rows in all terms of the two operands' outer product.

        Tensor cores cannot sum FP8 along rows, so such operands are first widened to `dtype`."""
        arrays = [each for a, b, bounds in terms for each in (widened(a, dtype), widened(b, dtype), bounds)]
        shape, itemsize = (len(arrays[2]) - 1, arrays[0].shape[1], arrays[1].shape[1]), jnp.dtype(dtype).itemsize
        mark = load.of_outer(*shape[1:], itemsize, shape[0] * shape[1] * shape[2] * itemsize)
        return self._run(arrays, shape, dtype, 0, mark)

    def _run(
        self, arrays: list[jax.Array], shape: Any, dtype: Any, contracted: int, mark: GroupedCostAnnotation
    ) -> jax.Array:
        varying = frozenset().union(*map(varying_axes, arrays))
        if not all(each.size for each in arrays):
            return vary_over(jnp.zeros(shape, dtype), varying)
        operands = [vary_over(each, varying) for each in arrays]
        with mark.scope():
            return _primitive.bind(*operands, how=self, shape=shape, dtype=jnp.dtype(dtype), contracted=contracted)[0]


def _require_exact_sums(precision: Any, dtype: Any) -> None:
    """The kernels multiply 16-bit operands exactly and sum in float32, which is all that any `Precision` asks for."""
    one = jax.ShapeDtypeStruct((1,), dtype)
    dot = jax.make_jaxpr(partial(jax.lax.dot_general, dimension_numbers=(((0,), (0,)), ((), ())), precision=precision))
    algorithm = dot(one, one).eqns[-1].params["precision"]
    if isinstance(algorithm, tuple | None) and not isinstance(algorithm, DotAlgorithm):
        return
    own = "BF16_BF16_F32" if dtype == jnp.bfloat16 else "F16_F16_F32"
    if not getattr(algorithm, "name", "").startswith(("DEFAULT", own, "TF32_TF32_F32", "F32_F32_F32")):
        raise NotImplementedError(
            f"The grouped GEMM's kernels multiply {dtype} as it is and sum in float32, so they cannot honour "
            f"precision={precision!r}. Leave it out, or set {Variable.GROUPED_GEMM}={LOOP}."
        )


def _result_types(first: Any, *_: Any, shape: tuple[int, ...], dtype: Any, **__: Any) -> list[Any]:
    return [first.update(shape=shape, dtype=dtype, weak_type=False, sharding=first.sharding.update(spec=jax.P()))]


def _compute(*arrays: jax.Array, how: GroupedGemms, dtype: Any, contracted: int, on_kernels: bool) -> list[jax.Array]:
    """With `contracted` 0 it is the outer product."""
    terms = list(zip(*(arrays[i::3] for i in range(3)), strict=True))
    x, weights, bounds = terms[0]
    # The tensor cores sum FP8 products with fewer bits than they sum bfloat16's.
    takes_fp8 = on_kernels and how.precision is Precision.DEFAULT
    if x.dtype.itemsize == 1 and not (takes_fp8 and (x.dtype == weights.dtype or multiplies_mixed_fp8())):
        x, weights = x.astype(jnp.bfloat16), weights.astype(jnp.bfloat16)  # That changes no value.
    if on_kernels:
        from te_cgemm._src.kernels.sm90.grouped_gemm import kernels, self_check

        if gpu := self_check.hopper_gpu():
            self_check.require_right(self_check.Variant.of(x, weights, dtype, contracted), gpu)
        with jax.enable_x64(False):
            return [
                kernels.multiply(x, weights, bounds, contracted, dtype) if contracted else kernels.outer(terms, dtype)
            ]
    if not contracted:
        return [loop.outer(terms, dtype, how.precision)]
    return [loop.multiply(x, weights, bounds, contracted, dtype, how.precision)]


def _lower(context: Any, *arrays: Any, how: GroupedGemms, shape: Any, **parameters: Any) -> Any:
    on_kernels = how.on_kernels and set(context.module_context.platforms) == {"cuda"}
    return lower_untyped(partial(_compute, how=how, on_kernels=on_kernels, **parameters), context, arrays)


_primitive = own_primitive("te_cgemm_grouped", _result_types, _lower)
