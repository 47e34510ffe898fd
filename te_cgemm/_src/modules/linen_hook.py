"""The `dot_general` hook as a Linen module, which can hold FP8 state."""

import functools
from typing import Any

import jax
from flax import linen as nn

from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.logical import LogicalAxes
from te_cgemm._src.fp8.recipes import Recipe, as_recipe
from te_cgemm._src.fp8.sets import HOOK_COLLECTION
from te_cgemm._src.modules.linen import quantizers_of
from te_cgemm._src.ops.linear.api.hook import CollectiveDotGeneral, collective_dot_general


def make_dot_general_cls(
    recipe: Any,
    collective_op: CollectiveOp = CollectiveOp.NONE,
    *,
    input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    transpose_batch_sequence: bool = False,
) -> type[nn.Module]:
    """Return :func:`te_cgemm.collective_dot_general` as a module class, for a stock Linen layer's `dot_general_cls=`.

    As in TE, delayed scaling's state is in the collection "_overwrite_with_gradient".

    Args:
        recipe: The FP8 recipe, ours or TE's. It needs no :func:`te_cgemm.autocast`. None follows the enclosing one.
        collective_op: The collective to hide behind the GEMM.
        input_axes, kernel_axes, transpose_batch_sequence: As for :func:`te_cgemm.collective_dot_general`.
    """
    hook = collective_dot_general(
        collective_op, input_axes=input_axes, kernel_axes=kernel_axes, transpose_batch_sequence=transpose_batch_sequence
    )
    return _class_for(recipe and as_recipe(recipe), hook)


@functools.cache  # Equal arguments give the same class, so that jit does not trace a model again.
def _class_for(recipe: Recipe | None, hook: CollectiveDotGeneral) -> type[nn.Module]:
    # Flax names the state after the class, and this name opens TE's checkpoints.
    class TEWrapper_dot_general(nn.Module):
        @nn.compact
        def __call__(self, *operands: Any, **options: Any) -> jax.Array:
            return hook.apply_for_a_module(quantizers_of(self, HOOK_COLLECTION, recipe), *operands, **options)

    return TEWrapper_dot_general
