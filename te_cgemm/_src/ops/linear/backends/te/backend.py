"""The output and the dgrad on TE's kernels. As in TE, the wgrad gathers its operand with a plain collective."""

import math
from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.op import Status
from te_cgemm._src.core.workload.footprint import GATHERS, SCATTERS, Footprint
from te_cgemm._src.ops.linear.backends.base import Backend, Parts, Runtime, Wgrad
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.backends.custom_call import missing_from_jax, obstacles_to_custom_calls
from te_cgemm._src.ops.linear.backends.te import job, limits, machine, userbuffers
from te_cgemm._src.ops.linear.plan import Plan

_HOW_TO_USE = (
    "with one GPU for each process; run `te-cgemm check --backend te`, and for auto to take it, "
    "save it as a winner with `te-cgemm bench --save` or call te_cgemm.collective_gemm_bootstrap()"
)


class TeRuntime(Runtime):
    def status(self) -> Status:
        problems = missing_from_jax() or machine.hardware_problems() + machine.software_problems()
        return Status(not problems, "; ".join(problems) or _HOW_TO_USE)

    def is_present(self) -> bool:
        return machine.is_installed()

    def is_preferred(self) -> bool:
        return job.is_asked_for()

    def join_job(self) -> None:
        job.survey()


@dataclass(frozen=True)
class TransformerEngine(Backend):
    name = "te"
    applies_scales = True
    runtime = TeRuntime()

    @classmethod
    def refusals(cls, plan: Plan, forced: bool) -> list[str]:
        return obstacles_to_custom_calls(plan) or limits.refusals(plan, forced)

    def footprint(self, plan: Plan, gathers: bool, backward: bool) -> Footprint:
        return {"te_gemm": 1, GATHERS: 0, SCATTERS: 0}

    def gather_gemm(self, ctx: Context, x: jax.Array, weights: jax.Array, in_order: bool) -> Parts:
        return (_gemm(ctx, "x", x, weights, gathers=True),)

    def gemm_scatter(self, ctx: Context, x: Parts, weights: jax.Array) -> jax.Array:
        return _gemm(ctx, "x", x[0], weights, gathers=False)

    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        x, dy = fence((x, dy))  # Otherwise XLA may gather x in the forward pass, and keep it.
        wgrad = ctx.gemms.wgrad(ctx.collectives.all_gather(x, 1), dy[0], ctx.partial_dtype)
        # Otherwise XLA puts off every layer's wgrad to the end, and keeps all their operands.
        return fence((_gemm(ctx, "dgrad", dy[0], weights, gathers=False), wgrad))

    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        wgrad = ctx.gemms.wgrad(x[0], ctx.collectives.all_gather(dy, 1), ctx.partial_dtype)
        return ctx.pinned(((_gemm(ctx, "dgrad", dy, weights, gathers=True),), wgrad))


def _gemm(ctx: Context, role: str, activation: jax.Array, weights: jax.Array, gathers: bool) -> jax.Array:
    from te_cgemm._src.ops.linear.backends.te.kernel import GemmConfig, collective_gemm

    plan = ctx.plan
    weights_dim, operands, scales = ctx.gemms.factors(role, activation, weights)
    if gathers and scales and scales[0].ndim > 1:  # Userbuffers does not carry block scales.
        scales[0] = ctx.collectives.all_gather(scales[0].view("uint8"), 1).view(scales[0].dtype)
    hidden = activation.shape[2] if gathers else weights.shape[1 - weights_dim]
    in_fp8 = bool(scales)
    job.claim(ctx.ranks, plan.mesh.size, userbuffers.Chunk(math.prod(plan.local_token_shape), hidden, in_fp8))
    config = GemmConfig(gathers, plan.group.axes[0], ctx.ranks, weights_dim, in_fp8 and plan.has_precise_fp8_sums)
    return collective_gemm(config, *operands, *scales)
