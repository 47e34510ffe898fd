"""The output and the dgrad on the fused kernel, which also gathers what the wgrad needs."""

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.choice import Tuning
from te_cgemm._src.core.collectives import MockCollectives
from te_cgemm._src.core.mesh import AnyMesh
from te_cgemm._src.core.op import Status
from te_cgemm._src.core.workload.footprint import GATHERS, SCATTERS, Footprint
from te_cgemm._src.kernels.sm90.collective_gemm.problem import GemmOperands, Problem
from te_cgemm._src.kernels.sm90.collective_gemm.tiling import Tiles
from te_cgemm._src.ops.linear.backends.base import Backend, Parts, Runtime, Wgrad
from te_cgemm._src.ops.linear.backends.context import Context
from te_cgemm._src.ops.linear.backends.custom_call import missing_from_jax, obstacles_to_custom_calls
from te_cgemm._src.ops.linear.backends.fused import limits
from te_cgemm._src.ops.linear.backends.fused.reference import plain_gemm
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.sizes import GemmSizes

if TYPE_CHECKING:
    from te_cgemm._src.kernels.sm90.collective_gemm.peers import Peers

TUNED_TILES = (Tiles(), Tiles(stages=4), Tiles(blocks=1), Tiles(tokens=192, stages=4), Tiles(tokens=128, stages=5))
_CAVEATS = {
    limits.VIRTUAL: "One GPU played all ranks, which shows the protocol and the results on hardware, but not NVLink.",
    limits.INTERPRETED: "A CPU interpreted the kernels, which shows the protocol and the results, but no hardware.",
}


class FusedRuntime(Runtime):
    def status(self) -> Status:
        if missing := missing_from_jax():
            return Status(False, missing[0], checks_on_one_gpu=True)
        usable, advice = limits.machine_state()
        return Status(usable, advice, checks_on_one_gpu=True)

    def is_present(self) -> bool:
        return jax.default_backend() != "cpu"

    def stand_in_peers(self, mesh: AnyMesh) -> tuple[str, str]:
        kind = limits.peers_on(mesh)
        return kind, _CAVEATS.get(kind, "")


@dataclass(frozen=True)
class Fused(Backend):
    name = "fused"
    applies_scales = True
    runtime = FusedRuntime()

    settings: Tiles = Tiles()

    @classmethod
    def tunings(cls, mesh: AnyMesh, sizes: GemmSizes, backward: bool) -> Sequence[Tuning]:
        candidates = TUNED_TILES if limits.peers_on(mesh) == limits.REAL else TUNED_TILES[:1]
        return [tuple(sorted(asdict(tiles).items())) for tiles in candidates]

    @classmethod
    def refusals(cls, plan: Plan, forced: bool) -> list[str]:
        return obstacles_to_custom_calls(plan) or limits.refusals(plan, forced)

    def footprint(self, plan: Plan, gathers: bool, backward: bool) -> Footprint:
        peers = limits.peers_on(plan.mesh)
        calls = {"callback" if peers == limits.INTERPRETED else "mosaic_gpu": 1}
        return calls if peers == limits.REAL else calls | {GATHERS: 0, SCATTERS: 0}

    def gather_gemm(self, ctx: Context, x: jax.Array, weights: jax.Array, in_order: bool) -> Parts:
        return tuple(self._gemm(ctx, "x", x, weights, gathers=True))

    def gemm_scatter(self, ctx: Context, x: Parts, weights: jax.Array) -> jax.Array:
        return self._gemm(ctx, "x", x[0], weights, gathers=False)[0]

    def gather_gemm_grads(self, ctx: Context, x: jax.Array, weights: jax.Array, dy: Parts) -> tuple[jax.Array, Wgrad]:
        dgrad, gathered = self._gemm(ctx, "dgrad", dy[0], weights, gathers=False, side_payload=x)
        # Unfenced, XLA may put this GEMM off, and the gathered tokens then stay in memory.
        return fence((dgrad, ctx.gemms.wgrad(gathered, dy[0], ctx.partial_dtype)))

    def gemm_scatter_grads(self, ctx: Context, x: Parts, weights: jax.Array, dy: jax.Array) -> tuple[Parts, Wgrad]:
        dgrad, gathered = self._gemm(ctx, "dgrad", dy, weights, gathers=True)
        return ctx.pinned(((dgrad,), ctx.gemms.wgrad(x[0], gathered, ctx.partial_dtype)))

    def _gemm(
        self,
        ctx: Context,
        role: str,
        tokens: jax.Array,
        weights: jax.Array,
        gathers: bool,
        side_payload: jax.Array | None = None,
    ) -> list[jax.Array]:
        """Return the GEMM's result and, for the role "dgrad", also the operand that was all-gathered."""
        from te_cgemm._src.ops.linear.backends.fused.launch import launch

        plan = ctx.plan
        contracted_dim, factors, scales = ctx.gemms.factors(role, tokens, weights)
        scale = scales[0] * scales[1] if scales else None
        operands = GemmOperands(factors[0], factors[1], scale, side_payload)
        problem = Problem(
            gathers=gathers,
            ranks=ctx.ranks,
            contracted_dim=contracted_dim,
            dtype=plan.dtype if gathers else ctx.partial_dtype,
            returns_gathered=role == "dgrad",
            tiles=self.settings,
        )
        if ctx.ranks == 1 or not (tokens.size and weights.size):  # There is nothing to send.
            result, *gathered = plain_gemm(problem, ctx.collectives, operands)
        else:
            with _cost_scope(plan, problem, operands):
                result, *gathered = launch(problem, peers_for(ctx), ctx.collectives, operands)
        return [result.astype(plan.dtype), *gathered]


def _cost_scope(plan: Plan, problem: Problem, operands: GemmOperands) -> contextlib.AbstractContextManager[None]:
    """Return the scope that tells `explain` the kernel's cost. Stand-ins for peers are not worth pricing."""
    if limits.peers_on(plan.mesh) != limits.REAL:
        return contextlib.nullcontext()
    axes = tuple(plan.mesh.axis_names.index(axis) for axis in plan.group.axes)
    return problem.tiling(operands).annotation(axes).scope()


def peers_for(ctx: Context) -> "Peers":
    from te_cgemm._src.kernels.sm90.collective_gemm import hopper, interpreter, peers

    mesh, group = ctx.plan.mesh, ctx.plan.group
    kind = limits.peers_on(mesh)
    target = interpreter.Interpreter() if kind == limits.INTERPRETED else hopper.Hopper()
    if isinstance(ctx.collectives, MockCollectives):
        return peers.Loopback(group.size, target, ctx.collectives.bandwidth)
    if kind == limits.REAL:
        return peers.Real(group.size, target, tuple((axis, mesh.shape[axis]) for axis in group.axes))
    return peers.Virtual(group.size, target)
