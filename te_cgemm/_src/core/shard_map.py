"""The one way from global arrays to each device's shards, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.variance import tracks_variance, vary_if_reduced
from te_cgemm._src.core.layout import Layout, constrain, reduced_axes, retype, to_spec, without
from te_cgemm._src.core.plan import MeshPlan, TokenPlan


@dataclass(frozen=True)
class Sharded:
    """How an argument or a result of `on_shards` lies on the mesh."""

    layout: Layout
    pad_with: int | None = None  # For an array of tokens: the value with which its sequence is padded.
    is_in_place: bool = False  # It is a pytree that already lies so, and it is passed on untouched.


REPLICATED = Sharded((), is_in_place=True)


def on_shards(
    plan: MeshPlan, function: Callable[..., Any], inputs: tuple[Any, ...], outputs: Any
) -> Callable[..., Any]:
    """Return `function` mapped over all of the mesh's axes that a user's own `shard_map` has not taken.

    Args:
        plan: The call's plan. If it pads the sequence, `function` sees the padding, and the results lose it again.
        function: It runs on each device's shards.
        inputs, outputs: Pytrees with a `Sharded` for each argument and result.
    """

    def on_device(*shards: Any) -> Any:
        # A reduced operand varies from here on, so that each device keeps its own term of that gradient.
        return function(*jax.tree.map(vary_if_reduced, shards))

    def mapped(*args: Any) -> Any:
        in_specs = jax.tree.map(partial(_spec, plan), inputs, args)
        out_specs = jax.tree.map(partial(_spec, plan), outputs)
        placed = jax.tree.map(partial(_placed, plan), inputs, args)
        results = _shard_map(plan, on_device, in_specs, out_specs)(*placed)
        return jax.tree.map(partial(_unpadded, plan), outputs, results)

    return mapped if plan.mapped_axes else on_device


def _spec(plan: MeshPlan, sharded: Sharded, array: Any = None) -> jax.P:
    reduced = frozenset() if array is None or sharded.is_in_place else reduced_axes(array)
    return to_spec(without(sharded.layout, plan.mesh.manual_axes), reduced)


def _placed(plan: MeshPlan, sharded: Sharded, array: Any) -> Any:
    if array is None or sharded.is_in_place:
        return array
    if sharded.pad_with is not None and isinstance(plan, TokenPlan) and plan.padding:
        widths = [(0, plan.padding if dim == plan.tokens.sequence_dim else 0) for dim in range(array.ndim)]
        array = jnp.pad(_with_whole_sequence(plan, array, sharded.layout), widths, constant_values=sharded.pad_with)
    return retype(array, sharded.layout, plan.mesh)


def _unpadded(plan: MeshPlan, sharded: Sharded, array: Any) -> Any:
    if sharded.pad_with is None or not (isinstance(plan, TokenPlan) and plan.padding):
        return array
    dim = plan.tokens.sequence_dim
    array = jax.lax.slice_in_dim(_with_whole_sequence(plan, array, sharded.layout), 0, plan.tokens.shape[dim], axis=dim)
    return constrain(array, sharded.layout, plan.mesh)


def _with_whole_sequence(plan: TokenPlan, array: jax.Array, layout: Layout) -> jax.Array:
    return retype(array, without(layout, layout[plan.tokens.sequence_dim]), plan.mesh)


def _shard_map(plan: MeshPlan, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """Return `jax.shard_map` of `function`, made safe to differentiate inside a user's own `shard_map`."""
    # Mixing checked and unchecked maps would sum gradients over the outer axes twice.
    # And under `vmap(spmd_axis_name=...)`, JAX cannot differentiate a checked one.
    checked = tracks_variance(plan.mesh) and not plan.vmapped_axes
    shard_map = partial(jax.shard_map, mesh=plan.mesh, axis_names=plan.mapped_axes, check_vma=checked)
    mapped = shard_map(function, in_specs=in_specs, out_specs=out_specs)
    if not (plan.is_nested and checked):
        return mapped

    # JAX cannot lower a nested map's residuals when they vary over an outer axis, so only the inputs are kept.
    # A dense layer's gradients need nothing else: the repeated forward pass is dead code.
    def pull_back(args: Any, cotangents: Any) -> Any:
        return jax.vjp(function, *args)[1](cotangents)

    without_residuals = jax.custom_vjp(mapped)
    without_residuals.defvjp(
        lambda *args: (mapped(*args), args), shard_map(pull_back, in_specs=(in_specs, out_specs), out_specs=in_specs)
    )
    return without_residuals
