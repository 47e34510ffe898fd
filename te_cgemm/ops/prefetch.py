"""Gathering kernels over FSDP behind earlier work that leaves the link idle, such as attention.

In a scan, XLA moves such a gather to the end of the layer before, where a ring has the link. Two fences hold it here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from te_cgemm import _compat, context
from te_cgemm.layout import Layout, axes_in, constrain, impose, only, without
from te_cgemm.mesh import roles_of, size_of
from te_cgemm.ops import arguments
from te_cgemm.ops.linear import known_layout

Gathered = tuple[jax.Array | None, ...]


def gather_behind(
    work: Callable[[jax.Array], Any], x: jax.Array, kernels: Sequence[jax.Array], layouts: Sequence[Layout | None]
) -> tuple[Any, Gathered]:
    """`work(x)`, and for each kernel that FSDP splits a gathered copy in x's dtype."""
    x, mesh = arguments.floating("x", x), _compat.ambient_mesh()
    if mesh is None or mesh.manual_axes:  # In a shard_map, a fence would change over which axes the kernels vary.
        return work(x), (None,) * len(kernels)
    fsdp = roles_of(mesh).batch
    known = [known_layout(kernel, layout) or () for kernel, layout in zip(kernels, layouts, strict=True)]
    split = {i: layout for i, layout in enumerate(known) if size_of(axes_in(only(layout, fsdp)), mesh) > 1}
    if not split:
        return work(x), (None,) * len(kernels)
    x, shards = _fence(x, {i: constrain(kernels[i].astype(x.dtype), layout, mesh) for i, layout in split.items()})
    gathered = {i: impose(constrain(shards[i], split[i], mesh), without(split[i], fsdp), mesh) for i in split}
    with context.sharing_the_link():
        result = work(x)
    result, gathered = _fence(result, gathered)
    return result, tuple(map(gathered.get, range(len(kernels))))


@jax.custom_jvp
def _fence(value: Any, kernels: Any) -> tuple[Any, Any]:
    """Unlike a bare barrier, it leaves nothing in the backward pass."""
    return jax.lax.optimization_barrier((value, kernels))


_fence.defjvp(lambda primals, tangents: (_fence(*primals), tangents))
