"""The output and the input gradient on TE's kernels. As in TE, the weights' gradient gathers its operand plainly."""

import math
from dataclasses import dataclass

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.backends.base import GATHERS, SCATTERS, Backend, Call, Footprint, Tuning, Wide
from te_cgemm._src.backends.te import job, limits, machine, userbuffers
from te_cgemm._src.compat.private import CONCRETE_MESH, LOWERED_FOR_DEVICES
from te_cgemm._src.partition.mesh import AnyMesh

_HOW_TO_USE = (
    "with one GPU for each process; run `te-cgemm check --backend te`, and for auto to take it, "
    "save it as a winner with `te-cgemm bench --save` or call te_cgemm.collective_gemm_bootstrap()"
)


@dataclass(frozen=True)
class TransformerEngine(Backend):
    name = "te"
    is_opaque = True
    applies_scales = True
    private_names = (CONCRETE_MESH, LOWERED_FOR_DEVICES)

    @classmethod
    def state(cls) -> tuple[bool, str]:
        problems = machine.hardware_problems() + machine.software_problems()
        return not problems, "; ".join(problems) or _HOW_TO_USE

    @classmethod
    def is_preferred(cls) -> bool:
        return job.is_asked_for()

    @classmethod
    def is_present(cls) -> bool:
        return machine.is_installed()

    @classmethod
    def join_job(cls) -> None:
        job.survey()

    @classmethod
    def refusals(cls, call: Call) -> list[str]:
        return limits.refusals(call)

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        return {"te_gemm": 1, GATHERS: 0, SCATTERS: 0}

    def gather_gemm(self, x: jax.Array, weights: jax.Array, in_order: bool) -> Wide:
        return (self._product("x", x, weights, gathers=True),)

    def gemm_scatter(self, x: Wide, weights: jax.Array) -> jax.Array:
        return self._product("x", x[0], weights, gathers=False)

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        x, dy = fence((x, dy))  # Otherwise XLA may gather x in the forward pass, and keep it.
        d_weights = self.gemms.weights_grad(self.links.gather(x, 1), dy[0], self.partial_dtype)
        # Otherwise XLA puts off every layer's weight gradient to the end, and keeps all their operands.
        return fence((self._product("dgrad", dy[0], weights, gathers=False), d_weights))

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]:
        d_weights = self.gemms.weights_grad(x[0], self.links.gather(dy, 1), self.partial_dtype)
        return self.pinned(((self._product("dgrad", dy, weights, gathers=True),), d_weights))

    def _product(self, role: str, activation: jax.Array, weights: jax.Array, gathers: bool) -> jax.Array:
        from te_cgemm._src.backends.te.kernel import Product, collective_gemm

        weights_dim, operands, scales = self.gemms.factors(role, activation, weights)
        if gathers and scales and scales[0].ndim > 1:  # Userbuffers does not carry block scales.
            scales[0] = self.links.gather(scales[0].view("uint8"), 1).view(scales[0].dtype)
        group = self.plan.group
        hidden = activation.shape[2] if gathers else weights.shape[1 - weights_dim]
        chunk = userbuffers.Chunk(math.prod(self.plan.narrow_shard), hidden, bool(scales))
        job.claim(group.size, self.plan.mesh.size, chunk)
        product = Product(gathers, group.axes[0], group.size, weights_dim, bool(scales) and self.plan.sums_precisely)
        return collective_gemm(product, *operands, *scales)
