"""Where every layer enters: to the plain reference, or through a plan to the collective path."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from te_cgemm._src.linear.collective import Joint, run
from te_cgemm._src.linear.projection import Projection, plan_for
from te_cgemm._src.linear.reference import plain_dense
from te_cgemm._src.linear.sharing import intercept
from te_cgemm._src.partition.layout import known_layout


def project(x: jax.Array, projection: Projection) -> jax.Array:
    def side_by_side(projections: Sequence[Projection]) -> list[jax.Array]:
        return run(plan_for(x, projections), x, projections)

    projection = projection.ready_for(x)
    if projection.settings.op.is_none:
        return plain_dense(x, projection)
    return intercept(x, projection, side_by_side)


def project_twice(x: jax.Array, first: Projection, joint: Joint, second: Projection) -> jax.Array:
    """Two layers in series. They share one plan, and stay on shards, unless something needs the whole inner array."""
    if not (joint.dropout or first.settings.op.is_none or second.settings.op.is_none):
        pair = first.ready_for(x), second.ready_for((x, first.weights))
        plan = plan_for(x, pair)
        if not (plan.is_nested or (plan.padding and second.quantizers)):  # Padding would enter the FP8 scale.
            return run(plan, x, pair, joint)[0]
    second = replace(second, output_layout=known_layout(x, first.settings.input_layout))
    return project(joint.on_whole(project(x, first)), second)
