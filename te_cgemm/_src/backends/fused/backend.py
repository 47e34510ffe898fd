"""The output and the input gradient on the fused kernel, which also gathers what the weights' gradient needs."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.backends.base import GATHERS, LOOPED_BACK, SCATTERS, Backend, Call, Footprint, Tuning, Wide
from te_cgemm._src.backends.fused import limits
from te_cgemm._src.backends.fused.product import Operands, Product
from te_cgemm._src.backends.fused.tiling import Tiles
from te_cgemm._src.backends.links import ImaginedLinks
from te_cgemm._src.backends.work import Sizes
from te_cgemm._src.compat.private import CONCRETE_MESH, LOWERED_FOR_DEVICES
from te_cgemm._src.partition.mesh import AnyMesh

if TYPE_CHECKING:
    from te_cgemm._src.backends.fused.peers import Peers

TUNED_TILES = (Tiles(), Tiles(stages=4), Tiles(blocks=1), Tiles(tokens=192, stages=4), Tiles(tokens=128, stages=5))
_CAVEATS = {
    limits.VIRTUAL: "One GPU played all ranks, which shows the protocol and the results on hardware, but not NVLink.",
    limits.INTERPRETED: "A CPU interpreted the kernels, which shows the protocol and the results, but no hardware.",
}


@dataclass(frozen=True)
class Fused(Backend):
    name = "fused"
    is_opaque = True
    applies_scales = True
    private_names = (CONCRETE_MESH, LOWERED_FOR_DEVICES)
    alone = LOOPED_BACK
    checks_on_one_gpu = True

    @classmethod
    def state(cls) -> tuple[bool, str]:
        return limits.machine_state()

    @classmethod
    def is_present(cls) -> bool:
        return jax.default_backend() != "cpu"

    @classmethod
    def refusals(cls, call: Call) -> list[str]:
        return limits.refusals(call)

    @classmethod
    def peers_on(cls, mesh: AnyMesh) -> tuple[str, str]:
        return limits.peers_on(mesh), _CAVEATS.get(limits.peers_on(mesh), "")

    @classmethod
    def tunings(cls, mesh: AnyMesh, sizes: Sizes, backward: bool) -> Sequence[Tuning]:
        tiles = TUNED_TILES if limits.peers_on(mesh) == limits.REAL else TUNED_TILES[:1]
        return [tuple(sorted(dataclasses.asdict(each).items())) for each in tiles]

    @classmethod
    def require_tuning(cls, tuning: Tuning) -> None:
        if unknown := dict(tuning).keys() - dataclasses.asdict(Tiles()).keys():
            raise ValueError(f"the backend {cls.name} has no setting {min(unknown)!r}")
        Tiles(**dict(tuning))

    @classmethod
    def footprint(cls, mesh: AnyMesh, size: int, tuning: Tuning, gathers: bool, backward: bool) -> Footprint:
        peers = limits.peers_on(mesh)
        calls = {"callback" if peers == limits.INTERPRETED else "mosaic_gpu": 1}
        return calls if peers == limits.REAL else calls | {GATHERS: 0, SCATTERS: 0}

    def gather_gemm(self, x: jax.Array, weights: jax.Array, in_order: bool) -> Wide:
        return tuple(self._product("x", x, weights, gathers=True))

    def gemm_scatter(self, x: Wide, weights: jax.Array) -> jax.Array:
        return self._product("x", x[0], weights, gathers=False)[0]

    def gather_gemm_grads(self, x: jax.Array, weights: jax.Array, dy: Wide) -> tuple[jax.Array, jax.Array]:
        dx, gathered = self._product("dgrad", dy[0], weights, gathers=False, cargo=x)
        # Unfenced, XLA may put this GEMM off, and the gathered tokens then stay in memory.
        return fence((dx, self.gemms.weights_grad(gathered, dy[0], self.partial_dtype)))

    def gemm_scatter_grads(self, x: Wide, weights: jax.Array, dy: jax.Array) -> tuple[Wide, jax.Array]:
        dx, gathered = self._product("dgrad", dy, weights, gathers=True)
        return self.pinned(((dx,), self.gemms.weights_grad(x[0], gathered, self.partial_dtype)))

    def peers(self) -> "Peers":
        from te_cgemm._src.backends.fused import hopper, interpreter, peers

        kind, group = limits.peers_on(self.plan.mesh), self.plan.group
        chip = interpreter.Interpreter() if kind == limits.INTERPRETED else hopper.Hopper()
        if isinstance(self.links, ImaginedLinks):
            return peers.Loopback(group.size, chip, self.links.bandwidth)
        if kind == limits.REAL:
            return peers.Real(group.size, chip, tuple((axis, self.plan.mesh.shape[axis]) for axis in group.axes))
        return peers.Virtual(group.size, chip)

    def _product(
        self, role: str, tokens: jax.Array, weights: jax.Array, gathers: bool, cargo: Any = None
    ) -> list[jax.Array]:
        from te_cgemm._src.backends.fused.launch import launch

        contracted_dim, factors, scales = self.gemms.factors(role, tokens, weights)
        operands = Operands(factors[0], factors[1], scales[0] * scales[1] if scales else None, cargo)
        dtype, group = self.plan.dtype if gathers else self.partial_dtype, self.plan.group
        product = Product(gathers, group.size, contracted_dim, dtype, role == "dgrad", Tiles(**dict(self.tuning)))
        if group.size == 1 or not (tokens.size and weights.size):  # There is nothing to send.
            result, *gathered = product.plainly(self.links, operands)
        else:
            axes = tuple(map(self.plan.mesh.axis_names.index, group.axes))
            is_real = limits.peers_on(self.plan.mesh) == limits.REAL  # Stand-ins for peers are not worth pricing.
            with product.tiling(operands).mark(axes).scope() if is_real else contextlib.nullcontext():
                result, *gathered = launch(product, self.peers(), self.links, operands)
        return [result.astype(self.plan.dtype), *gathered]
