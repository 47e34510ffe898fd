"""Where every dense layer and MLP enters. A call is planned once, dispatched once, and then run."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax

from te_cgemm._src.compat import callers
from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.config import contexts
from te_cgemm._src.core.call import FallbackReason
from te_cgemm._src.core.choice import turns_off
from te_cgemm._src.core.dispatch import Plain, automatic, dispatch, is_automatic, is_off, leave_to_xla
from te_cgemm._src.core.layout import Layout, axes_in, constrain, impose, known_layout, without
from te_cgemm._src.core.mesh import roles_of
from te_cgemm._src.core.remat import as_layer_result
from te_cgemm._src.ops.linear.activation import Function
from te_cgemm._src.ops.linear.call import LinearCall
from te_cgemm._src.ops.linear.intermediate import Intermediate
from te_cgemm._src.ops.linear.on_backends import run_on_backends
from te_cgemm._src.ops.linear.overlap_scope import OverlapScope
from te_cgemm._src.ops.linear.plan import Plan, WeightsPlan
from te_cgemm._src.ops.linear.projection import Projection, plan_for, products_of
from te_cgemm._src.ops.linear.reference import plain_dense
from te_cgemm._src.ops.linear.sharing import intercept


def project(x: jax.Array, projection: Projection) -> jax.Array:
    projection = projection.ready_for(x)
    if projection.settings.op.is_none:
        y = as_layer_result(plain_dense(x, projection))
    elif is_off():
        y = _plain_dot(x, projection.turned_off())
    else:
        y = intercept(x, projection, _side_by_side)
    return projection.low_rank.added_to(y, x) if projection.low_rank else y


def project_twice(x: jax.Array, first: Projection, intermediate: Intermediate, second: Projection) -> jax.Array:
    """Run an MLP. Its layers are one call, and stay on shards, unless something needs the whole inner array."""
    named = _layout_to_return(x, first)

    def in_series(layer: Callable[[jax.Array, Projection], jax.Array], between: Function) -> jax.Array:
        return layer(between(layer(x, first)), replace(second, output_layout=known_layout(x, named)))

    def plainly(plan: Plan | None) -> list[jax.Array]:
        between = intermediate.on_whole if plan is None else partial(intermediate.between_plain_dots, plan=plan)
        return [in_series(lambda x, projection: _plain_dot(x, projection.ready_for(x)), between)]

    has_both_collectives = not (first.settings.op.is_none or second.settings.op.is_none or is_off())
    if not has_both_collectives or first.low_rank or not intermediate.suits_shards:
        return in_series(project, intermediate.on_whole)
    pair = first.ready_for(x), replace(second, output_layout=named).ready_for((x, first.weights))
    plan = plan_for(x, pair)
    # Padding would enter the second GEMM's FP8 scale.
    if isinstance(plan, Plan) and (plan.is_nested or (plan.padding and second.quantizers)):
        return in_series(project, intermediate.on_whole)
    return _run(plan, x, pair, intermediate, plainly)[0]


def gains_from_an_overlap_scope(x: jax.Array, pair: Sequence[Projection]) -> bool:
    """Return False for an MLP whose GEMMs are better left to XLA, which uses them to hide DP's and FSDP's transfers."""
    if ambient_mesh() is None or x.ndim < 2:
        return True
    with OverlapScope().running():
        plan = plan_for(x, pair)
    if not isinstance(plan, Plan) or plan.group.size == 1:
        return True
    call = replace(LinearCall.of(plan, pair), may_be_plain=True)
    if call.fallback or not is_automatic(call):
        return True
    choice = automatic(call).choice
    return choice is not None and not turns_off(choice)


def _side_by_side(x: jax.Array, projections: Sequence[Projection]) -> list[jax.Array]:
    """Run layers that share the collective on x."""

    def plainly(plan: Plan | None) -> list[jax.Array]:
        return [_plain_dot(x, projection if plan else projection.turned_off()) for projection in projections]

    return _run(plan_for(x, projections), x, projections, None, plainly)


def _run(
    plan: Plan | FallbackReason,
    x: jax.Array,
    projections: Sequence[Projection],
    intermediate: Intermediate | None,
    plainly: Callable[[Plan | None], list[jax.Array]],
) -> list[jax.Array]:
    """Return the results of the last product. `plainly` gives them by plain dots, and gets any plan to keep to."""
    with _named_for_explain():
        if isinstance(plan, FallbackReason):
            leave_to_xla(plan, products_of(projections), x.shape[: -projections[0].settings.contracting])
            return plainly(None)
        call = LinearCall.of(plan, projections)
        choice = dispatch(call)
        if choice is Plain.BARE:
            return plainly(None)
        last = plan.products[-1]
        # Only XLA can see whether a hooked model splits its residual by sequence.
        writes_residual = call.is_hook and last[0].op.is_reduce_scatter
        if choice is Plain.AS_BASELINE or (choice is Plain.WITH_LAYOUTS and writes_residual):
            return plainly(plan)
        if choice is Plain.WITH_LAYOUTS:
            layouts = map(plan.output_layout, last)
            results = [impose(y, layout, plan.mesh) for y, layout in zip(plainly(plan), layouts, strict=True)]
        else:
            results = run_on_backends(plan, choice, x, projections, intermediate)
        results = [_with_whole_heads(plan, weight, y) for weight, y in zip(last, results, strict=True)]
        wanted = [projection.output_layout for projection in projections[-len(last) :]]
        return [constrain(y, layout, plan.mesh) for y, layout in zip(results, wanted, strict=True)]


def _plain_dot(x: jax.Array, projection: Projection) -> jax.Array:
    with jax.named_scope(projection.settings.op.value):
        return as_layer_result(plain_dense(x, projection))


def _with_whole_heads(plan: Plan, weight: WeightsPlan, y: jax.Array) -> jax.Array:
    """Gather heads that were split apart. XLA gives attention a wrong key gradient when it does that by itself."""
    if not weight.splits_heads_apart:
        return y
    return impose(y, without(plan.output_layout(weight), plan.group.axes), plan.mesh)


def _named_for_explain() -> contextlib.AbstractContextManager[None]:
    path = contexts.decision_log.value and callers.module_path()
    return jax.named_scope(path) if path else contextlib.nullcontext()


def _layout_to_return(x: jax.Array, first: Projection) -> Layout | None:
    """Return the layout of an MLP's input. Names that leave the sequence whole describe it only after the gather."""
    named = first.settings.input_layout
    mesh = ambient_mesh()
    if named and mesh and first.settings.op.is_all_gather and set(axes_in(named)).isdisjoint(roles_of(mesh).tpsp):
        return known_layout(x, None)
    return named
