"""From the kernel shards that a device stores to the one matrix that it multiplies by, and back for the gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from te_cgemm import _compat
from te_cgemm.backends.links import reduce_scatter
from te_cgemm.layout import without
from te_cgemm.mesh import Axes, size_of
from te_cgemm.plan import Plan, Weight


class Kernel(NamedTuple):
    stored: jax.Array
    gathered: jax.Array | None = None  # A prefetched copy, for the forward pass alone.


def local_shape(plan: Plan, weight: Weight) -> tuple[int, ...]:
    """A kernel's shape on one device once FSDP has gathered it."""
    parts = plan.parts(plan.group.axes)
    return tuple(length // parts if dim == weight.split_dim else length for dim, length in enumerate(weight.shape))


def split_features(plan: Plan, weights: Sequence[Weight], joined: jax.Array) -> list[jax.Array]:
    """Cut the last dim into the features of each weight."""
    widths = [math.prod(local_shape(plan, weight)[weight.contracting :]) for weight in weights]
    return list(jax.lax.split(joined, widths, joined.ndim - 1)) if len(weights) > 1 else [joined]


def to_matrix(plan: Plan, weights: Sequence[Weight], kernels: Sequence[Kernel], varying: frozenset[str]) -> jax.Array:
    matrices = []
    for weight, (stored, gathered) in zip(weights, kernels, strict=True):
        kernel = _compat.vary_over(stored if gathered is None else gathered, varying)
        for dim, axes in _stored_axes(plan, weight) if gathered is None else ():
            kernel = jax.lax.all_gather(kernel, axes, axis=dim, tiled=True)
        matrices.append(kernel.reshape(math.prod(kernel.shape[: weight.contracting]), -1))
    return jnp.concatenate(matrices, axis=1)


def to_gradients(
    plan: Plan, weights: Sequence[Weight], kernels: Sequence[Kernel], d_matrix: jax.Array
) -> tuple[jax.Array, ...]:
    """Sum over the devices that saw other tokens: FSDP first, so that the DP sum is of the smaller array."""
    gradients = []
    for weight, kernel, part in zip(weights, kernels, split_features(plan, weights, d_matrix), strict=True):
        gradient = part.reshape(local_shape(plan, weight))
        for dim, axes in _stored_axes(plan, weight):
            gradient = reduce_scatter(gradient, axes, dim)
        replicas = _compat.varying_axes(gradient) - _compat.varying_axes(kernel.stored)
        gradients.append(jax.lax.psum(gradient, tuple(sorted(replicas))))
    return tuple(gradients)


def _stored_axes(plan: Plan, weight: Weight) -> list[tuple[int, Axes]]:
    stored = without(weight.layout, plan.group.axes)
    return [(dim, axes) for dim, axes in enumerate(stored) if size_of(axes, plan.mesh) > 1]
