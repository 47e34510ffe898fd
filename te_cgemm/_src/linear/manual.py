"""`shard_map`, made safe to differentiate inside a user's own `shard_map`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from te_cgemm._src.compat.variance import tracks_variance
from te_cgemm._src.partition.plan import OnMesh


def map_remaining_axes(plan: OnMesh, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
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
