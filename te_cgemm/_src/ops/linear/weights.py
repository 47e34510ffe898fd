"""Gathering weights over FSDP, and scattering their gradient.

A layer gathers its weights just before each GEMM. `overlap` gathers them for the forward pass earlier, behind work that
leaves the link idle. What lies between the two passes a `Weights` on without looking inside.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.compat.variance import reduce_scatter, vary_over, varying_axes
from te_cgemm._src.core.layout import Layout, axes_in, constrain, impose, known_layout, only, without
from te_cgemm._src.core.mesh import AnyMesh, roles_of, size_of
from te_cgemm._src.ops.linear.plan import Plan, WeightsPlan

Gathered = Mapping[str, jax.Array]


class Weights(NamedTuple):
    """A layer's weights. As a pytree, it may hold their layouts in place of arrays."""

    stored: Any
    gathered: Any = None  # A copy from `overlap`, for the forward pass alone.

    @staticmethod
    def layouts(plan: Plan, planned: WeightsPlan) -> "Weights":
        return Weights(planned.layout, only(planned.layout, plan.group.axes))

    def for_input(self, x: jax.Array, layout: Layout | None, mesh: AnyMesh) -> "Weights":
        """Return the weights constrained to `layout`, after checking that a gathered copy has x's dtype."""
        if self.gathered is not None and self.gathered.dtype != x.dtype:
            raise TypeError(
                f"overlap_with got an x of {self.gathered.dtype} and gathered the kernels in that dtype, but the MLP "
                f"got an input of {x.dtype}. Cast one of them to the other's dtype."
            )
        return self._replace(stored=constrain(self.stored, layout, mesh))


def to_matrix(
    plan: Plan, planned: Sequence[WeightsPlan], arrays: Sequence[Weights], varying: frozenset[str]
) -> jax.Array:
    """Return the [contracted, produced] matrix of all `arrays` side by side. Call this inside `shard_map`."""
    matrices = []
    for weight, (stored, gathered) in zip(planned, arrays, strict=True):
        if gathered is None:
            whole = vary_over(stored, varying)
            for dim, axes in plan.fsdp_dims(weight.layout):
                whole = jax.lax.all_gather(whole, axes, axis=dim, tiled=True)
        else:
            whole = vary_over(gathered, varying)
        matrices.append(whole.reshape(math.prod(whole.shape[: weight.contracting]), -1))
    return jnp.concatenate(matrices, axis=1)


def to_gradients(
    plan: Plan, planned: Sequence[WeightsPlan], arrays: Sequence[Weights], d_matrix: jax.Array
) -> tuple[jax.Array, ...]:
    """Reduce-scatter the wgrad over FSDP, and only then all-reduce over DP, which so sends the smaller array."""
    gradients = []
    for weight, array, part in zip(planned, arrays, split_features(plan, planned, d_matrix), strict=True):
        gradient = part.reshape(plan.local_shape(weight))
        for dim, axes in plan.fsdp_dims(weight.layout):
            gradient = reduce_scatter(gradient, axes, dim)
        dp_axes = tuple(sorted(varying_axes(gradient) - varying_axes(array.stored)))
        gradients.append(jax.lax.psum(gradient, dp_axes))
    return tuple(gradients)


def split_features(plan: Plan, planned: Sequence[WeightsPlan], joined: jax.Array) -> list[jax.Array]:
    """Cut the last dim into the features of each of the weights that lie side by side."""
    widths = [math.prod(plan.local_shape(weight)[weight.contracting :]) for weight in planned]
    return list(jax.lax.split(joined, widths, joined.ndim - 1)) if len(planned) > 1 else [joined]


def overlap(
    work: Callable[[jax.Array], Any],
    x: jax.Array,
    arrays: Mapping[str, jax.Array],
    layouts: Mapping[str, Layout | None],
) -> tuple[Any, Gathered]:
    """Return `work(x)`, and a gathered copy in x's dtype of each named array that FSDP splits."""
    mesh = ambient_mesh()
    # In a shard_map, a fence would change over which axes the weights vary.
    if mesh is None or mesh.manual_axes:
        return work(x), {}
    fsdp = roles_of(mesh).batch
    known = {name: known_layout(arrays[name], layout) or () for name, layout in layouts.items()}
    split = {name: layout for name, layout in known.items() if size_of(axes_in(only(layout, fsdp)), mesh) > 1}
    if not split:
        return work(x), {}
    shards = {name: constrain(arrays[name].astype(x.dtype), layout, mesh) for name, layout in split.items()}
    # In a scan, XLA would move the gather to the end of the layer before, where that layer has the link.
    x, shards = _fence(x, shards)
    gathered = {}
    for name, layout in split.items():
        gathered[name] = impose(constrain(shards[name], layout, mesh), without(layout, fsdp), mesh)
    return _fence(work(x), gathered)


@jax.custom_jvp
def _fence(value: Any, weights: Any) -> tuple[Any, Any]:
    """Fence the two together. Unlike a bare barrier, this leaves nothing in the backward pass."""
    return jax.lax.optimization_barrier((value, weights))


_fence.defjvp(lambda primals, tangents: (_fence(*primals), tangents))
