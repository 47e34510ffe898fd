"""Where every layer enters: to the plain reference, or through a plan to the collective path."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax

from te_cgemm._src.compat import callers
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config import contexts
from te_cgemm._src.linear.activation import Function
from te_cgemm._src.linear.collective import Joint, run
from te_cgemm._src.linear.projection import Projection, plan_for
from te_cgemm._src.linear.reference import plain_dense
from te_cgemm._src.linear.remat import as_layer_result
from te_cgemm._src.linear.sharing import intercept
from te_cgemm._src.partition.layout import Layout, axes_in, known_layout
from te_cgemm._src.partition.mesh import roles_of
from te_cgemm._src.partition.plan import Plan
from te_cgemm._src.selection.choice import declines
from te_cgemm._src.selection.waste import report_left_to_xla, runs_its_plan


def project(x: jax.Array, projection: Projection) -> jax.Array:
    projection = projection.ready_for(x)
    if projection.settings.op.is_none:
        y = as_layer_result(plain_dense(x, projection))
    else:
        y = intercept(x, projection, _side_by_side)
    return projection.low_rank.added_to(y, x) if projection.low_rank else y


def project_twice(x: jax.Array, first: Projection, joint: Joint, second: Projection) -> jax.Array:
    """Two layers in series. They share one plan, and stay on shards, unless something needs the whole inner array."""
    named, op = _layout_to_return(x, first), first.settings.op

    def in_series(between: Function) -> jax.Array:
        return project(between(project(x, first)), replace(second, output_layout=known_layout(x, named)))

    def plainly(plan: Plan) -> list[jax.Array]:
        with contexts.collectives_off(True):
            return [in_series(partial(joint.on_shards, plan=plan))]

    if not (op.is_none or second.settings.op.is_none or first.low_rank) and joint.suits_shards:
        pair = first.ready_for(x), replace(second, output_layout=named).ready_for((x, first.weights))
        plan, waste = plan_for(x, pair)
        # Padding would enter the FP8 scale.
        if plan and not (plan.is_nested or (plan.padding and second.quantizers)):
            if runs_its_plan(waste, op):
                with _named_for_explain():
                    return run(plan, x, pair, partial(plainly, plan), joint)[0]
            if not waste:  # This is the baseline of `explain`, which must be as good as what `auto` falls back on.
                return plainly(plan)[0]
    return in_series(joint.on_whole)


def gains_from_a_relay(x: jax.Array, pair: Sequence[Projection]) -> bool:
    """False for an MLP whose GEMMs are better spent on hiding the transfers of DP and FSDP, as XLA does by itself."""
    if ambient_mesh() is None or x.ndim < 2:
        return True
    plan, waste = plan_for(x, pair)
    return bool(waste) or not (plan and declines(replace(plan, in_relay=True), [each.quantizers for each in pair]))


def _side_by_side(x: jax.Array, projections: Sequence[Projection]) -> list[jax.Array]:
    (plan, waste), settings = plan_for(x, projections), projections[0].settings

    def plainly() -> list[jax.Array]:
        with jax.named_scope(settings.op.value):
            return [as_layer_result(plain_dense(x, each)) for each in projections]

    with _named_for_explain():
        if plan and runs_its_plan(waste, settings.op):
            return run(plan, x, projections, plainly)
        if waste and not contexts.collectives_off.value:
            tokens, weights = x.shape[: -settings.contracting], projections[0].weights.stored.shape
            report_left_to_xla(waste, settings.op, tokens, weights)
        return plainly()


def _named_for_explain() -> contextlib.AbstractContextManager[None]:
    path = contexts.decision_log.value and callers.module_path()
    return jax.named_scope(path) if path else contextlib.nullcontext()


def _layout_to_return(x: jax.Array, first: Projection) -> Layout | None:
    """That of an MLP's input. Names that leave the sequence whole describe it only after the gather."""
    named, mesh = first.settings.input_layout, ambient_mesh()
    if named and mesh and first.settings.op.is_all_gather and set(axes_in(named)).isdisjoint(roles_of(mesh).tpsp):
        return known_layout(x, None)
    return named
