"""The two grouped GEMMs as JAX operations, on the Hopper kernels where they can run and otherwise on the loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.lax import DotAlgorithm, Precision, PrecisionLike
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
from te_cgemm._src.kernels.sm90.grouped_gemm.tiles import OUTER_TILE_K, TILE
from te_cgemm._src.ops.grouped_gemm import KERNEL, LOOP, loop
from te_cgemm._src.ops.grouped_gemm.call import GroupedCall
from te_cgemm._src.ops.grouped_gemm.operands import ScaledOperand, dequantized

_OUTER = 0  # The value of `contracted` that stands for the outer product.


class Load(NamedTuple):
    """What a call is expected to hold. Only the cost model reads it, because the real sizes are not in the program."""

    rows: float
    groups: float
    extra_tiles: float  # A tile is computed twice where two groups meet, and half is padding where the last ends.

    @staticmethod
    def even(rows: int, groups: int) -> "Load":
        return Load(rows, groups, groups - 0.5)

    def times(self, count: int) -> "Load":
        return Load(count * self.rows, count * self.groups, count * self.extra_tiles)

    def multiply_annotation(self, k: int, n: int, itemsize: int, result_itemsize: int) -> GroupedCostAnnotation:
        """Return the cost of multiplying the rows by matrices of k x n."""
        traffic = k * (self.rows + self.groups * n) * itemsize + self.rows * n * result_itemsize
        return self._annotation(TILE, k * n, itemsize, traffic)

    def outer_annotation(self, m: int, n: int, itemsize: int, result_bytes: int) -> GroupedCostAnnotation:
        """Return the cost of an outer product that gives each group a matrix of m x n."""
        traffic = self.rows * (m + n) * itemsize + result_bytes
        return self._annotation(OUTER_TILE_K, m * n, itemsize, traffic)

    def _annotation(self, tile_rows: int, matrix_size: int, itemsize: int, traffic: float) -> GroupedCostAnnotation:
        computed_rows = self.rows + self.extra_tiles * tile_rows
        return GroupedCostAnnotation(
            needed_flops=round(2 * self.rows * matrix_size),
            flops=round(2 * computed_rows * matrix_size),
            operand_bits=8 * itemsize,
            traffic=round(traffic),
        )


@dataclass(frozen=True)
class GroupedGemms:
    precision: PrecisionLike
    on_kernels: bool

    @staticmethod
    def for_call(
        rows: int, weights_shape: tuple[int, ...], dtype: DTypeLike, precision: PrecisionLike, in_fp8: bool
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

    def multiply(
        self, x: ScaledOperand, weights: ScaledOperand, bounds: jax.Array, contracted: int, dtype: DTypeLike, load: Load
    ) -> jax.Array:
        """Multiply each row by its group's matrix. Rows of padding give zeros.

        The weights are [groups, k, n] if `contracted` is 1, and [groups, n, k] if it is 2.
        """
        matrices = weights.values
        in_fp8 = x.scale is not None
        product_dtype = sums_dtype(dtype) if in_fp8 else dtype
        if in_fp8 and contracted == 1:  # Tensor cores take FP8 only with the contracted dim last.
            matrices = matrices.mT
            contracted = 2
        rows, k = x.values.shape
        n = matrices.shape[3 - contracted]
        # At any other precision, FP8 operands are multiplied as bfloat16.
        itemsize = max(matrices.dtype.itemsize, 1 if self.precision is Precision.DEFAULT else 2)
        annotation = load.multiply_annotation(k, n, itemsize, jnp.dtype(product_dtype).itemsize)
        result = self._run([x.values, matrices, bounds], (rows, n), product_dtype, contracted, annotation)
        if x.scale is None or weights.scale is None:
            return result
        weights_scales = for_each_row(weights.scale, bounds, rows, padding=1)[:, None]
        return unscaled(result, x.scale, weights_scales).astype(dtype)

    def outer(
        self, terms: Sequence[tuple[ScaledOperand, ScaledOperand, jax.Array]], dtype: DTypeLike, load: Load
    ) -> jax.Array:
        """Return [groups, m, n]: for each group, the sum over all terms of `lhs.T @ rhs` on that group's rows.

        A term is (lhs, rhs, bounds). Tensor cores cannot sum FP8 along rows, so FP8 operands are first dequantized to
        `dtype`.
        """
        arrays = []
        for lhs, rhs, bounds in terms:
            arrays += [dequantized(lhs, dtype), dequantized(rhs, dtype), bounds]
        m = arrays[0].shape[1]
        n = arrays[1].shape[1]
        groups = len(arrays[2]) - 1
        itemsize = jnp.dtype(dtype).itemsize
        annotation = load.outer_annotation(m, n, itemsize, groups * m * n * itemsize)
        return self._run(arrays, (groups, m, n), dtype, _OUTER, annotation)

    def _run(
        self,
        arrays: list[jax.Array],
        shape: tuple[int, ...],
        dtype: DTypeLike,
        contracted: int,
        annotation: GroupedCostAnnotation,
    ) -> jax.Array:
        varying = frozenset().union(*map(varying_axes, arrays))
        if not all(array.size for array in arrays):
            return vary_over(jnp.zeros(shape, dtype), varying)
        operands = [vary_over(array, varying) for array in arrays]
        with annotation.scope():
            return _primitive.bind(*operands, gemms=self, shape=shape, dtype=jnp.dtype(dtype), contracted=contracted)[0]


def _require_exact_sums(precision: PrecisionLike, dtype: DTypeLike) -> None:
    """Refuse a dot algorithm that rounds the operands or the sums.

    The kernels multiply 16-bit operands exactly and sum in float32, which is all that any `Precision` asks for.
    """
    # Tracing a dot lets JAX bring the many forms of `precision` into one.
    vector = jax.ShapeDtypeStruct((1,), dtype)
    dot = partial(jax.lax.dot_general, dimension_numbers=(((0,), (0,)), ((), ())), precision=precision)
    algorithm = jax.make_jaxpr(dot)(vector, vector).eqns[-1].params["precision"]
    if isinstance(algorithm, tuple | None) and not isinstance(algorithm, DotAlgorithm):
        return
    native_algorithm = "BF16_BF16_F32" if dtype == jnp.bfloat16 else "F16_F16_F32"
    if not getattr(algorithm, "name", "").startswith(("DEFAULT", native_algorithm, "TF32_TF32_F32", "F32_F32_F32")):
        raise NotImplementedError(
            f"The grouped GEMM's kernels multiply {dtype} as it is and sum in float32, so they cannot honour "
            f"precision={precision!r}. Leave it out, or set {Variable.GROUPED_GEMM}={LOOP}."
        )


def _result_types(
    first: jax.core.ShapedArray, *_: object, shape: tuple[int, ...], dtype: DTypeLike, **__: object
) -> list[jax.core.ShapedArray]:
    return [first.update(shape=shape, dtype=dtype, weak_type=False, sharding=first.sharding.update(spec=jax.P()))]


def _compute(
    *arrays: jax.Array, precision: PrecisionLike, dtype: DTypeLike, contracted: int, on_kernels: bool
) -> list[jax.Array]:
    terms = list(zip(arrays[0::3], arrays[1::3], arrays[2::3], strict=True))
    x, weights, bounds = terms[0]
    # The tensor cores sum FP8 products with fewer bits than they sum bfloat16's.
    takes_fp8 = on_kernels and precision is Precision.DEFAULT
    if x.dtype.itemsize == 1 and not (takes_fp8 and (x.dtype == weights.dtype or multiplies_mixed_fp8())):
        x = x.astype(jnp.bfloat16)  # This changes no value.
        weights = weights.astype(jnp.bfloat16)
    if not on_kernels:
        if contracted == _OUTER:
            return [loop.outer(terms, dtype, precision)]
        return [loop.multiply(x, weights, bounds, contracted, dtype, precision)]

    from te_cgemm._src.kernels.sm90.grouped_gemm import kernels, self_check

    if gpu := self_check.hopper_gpu():
        self_check.require_correct(self_check.KernelVariant.of(x, weights, dtype, contracted), gpu)
    with jax.enable_x64(False):
        if contracted == _OUTER:
            return [kernels.outer(terms, dtype)]
        return [kernels.multiply(x, weights, bounds, contracted, dtype)]


def _lower(
    context: mlir.LoweringRuleContext, *arrays: Any, gemms: GroupedGemms, shape: tuple[int, ...], **parameters: Any
) -> Any:
    on_kernels = gemms.on_kernels and set(context.module_context.platforms) == {"cuda"}
    compute = partial(_compute, precision=gemms.precision, on_kernels=on_kernels, **parameters)
    return lower_untyped(compute, context, arrays)


_primitive = own_primitive("te_cgemm_grouped", _result_types, _lower)
