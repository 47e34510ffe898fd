"""One device's share of a layer, taken apart: its GEMMs without transfers, and its collectives without GEMMs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from te_cgemm._src.backends.gemms import Gemms
from te_cgemm._src.backends.links import ImaginedLinks, Links
from te_cgemm._src.backends.work import Sizes
from te_cgemm._src.fp8.sets import noop_quantizer_set
from te_cgemm._src.partition.plan import Plan, WeightsRequest, make_plan
from te_cgemm._src.selection.choice import Strategy, choose
from te_cgemm._src.tools.layers import Layer

Call = Callable[[], Any]
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Share:
    """The products of one rank, on the first local device."""

    layer: Layer
    plan: Plan
    sizes: Sequence[Sizes]

    @staticmethod
    def of(layer: Layer) -> "Share":
        shapes = [each.shape for name, each in layer.fields.items() if name.startswith("kernel")]
        requests = [WeightsRequest("", op, shape, 1, (None,)) for shape, op in zip(shapes, layer.ops, strict=True)]
        plan = make_plan(layer.mesh, layer.fields["x"].shape[:2], (), False, requests, jnp.dtype(layer.dtype))
        return Share(layer, plan, [Sizes.of(plan, [weight], len(requests) == 1) for weight in plan.weights])

    def whole_gemms(self) -> Call:
        """One library GEMM for each product and gradient."""

        def run(each: Sizes, a: Arrays) -> Any:
            gemms, dtype = Gemms(), self.plan.dtype
            x, dy = (a["gathered"], a["wide"]) if each.gathers else (a["wide"], a["gathered"])
            grads = [gemms.input_grad(dy, a["weights"], dtype), gemms.weights_grad(x, dy, dtype)]
            return gemms.output(x, a["weights"], dtype), grads * self.layer.backward

        return self._prepare([run] * len(self.sizes))

    def alone(self, link_bandwidth: float) -> Call:
        """All that the backends in use compute, with their copies and sums, and no other rank."""

        def run(strategy: Strategy, each: Sizes, a: Arrays) -> Any:
            links = ImaginedLinks(self.plan.group, a["rank"], a["gathered"], link_bandwidth)
            forward, backward = replace(strategy.forward, links=links), replace(strategy.backward, links=links)
            wide = (a["wide"],) if strategy.in_order else a["chunks"]
            if each.gathers:
                y: Any = forward.gather_gemm(a["narrow"], a["weights"], strategy.in_order)
                grads: Any = backward.gather_gemm_grads(a["again"], a["weights"], wide)
            else:
                y = forward.gemm_scatter(wide, a["weights"])
                grads = backward.gemm_scatter_grads(wide, a["weights"], a["narrow"])
            return y, [grads[0], grads[1].astype(self.plan.dtype)] * self.layer.backward

        strategies = choose(self.plan, [noop_quantizer_set] * len(self.sizes))
        return self._prepare([partial(run, strategy) for strategy in strategies])

    @property
    def link_bytes(self) -> int:
        """What one rank sends. An all-gather's backward pass scatters one gradient and gathers again for the other."""
        return sum(each.collective_bytes(True) * (1 + self.layer.backward * (1 + each.gathers)) for each in self.sizes)

    def collectives(self) -> Call:
        """The plain all-gathers and reduce-scatters of the layer, on the whole mesh."""
        mesh, links, spec = self.layer.mesh, Links(self.plan.group), jax.P(self.layer.mesh.axis_names)
        moves, arrays = [], []
        for each, backward in itertools.product(self.sizes, range(1 + self.layer.backward)):
            move, chunks = (links.gather, 1) if each.gathers != backward else (links.scatter, each.ranks)
            ones = partial(jnp.ones, (mesh.size * chunks * each.rows, each.hidden), self.plan.dtype)
            moves.append(move)
            arrays.append(jax.jit(ones, out_shardings=jax.NamedSharding(mesh, spec))())

        def move_all(arrays: list[jax.Array]) -> list[jax.Array]:
            return [move(array, 0) for move, array in zip(moves, arrays, strict=True)]

        return partial(jax.jit(jax.shard_map(move_all, mesh=mesh, in_specs=spec, out_specs=spec)), arrays)

    def _prepare(self, runs: Sequence[Callable[[Sizes, Arrays], Any]]) -> Call:
        def all_products(operands: Sequence[Arrays]) -> list[Any]:
            return [run(each, a) for run, each, a in zip(runs, self.sizes, operands, strict=True)]

        # On CPU, JAX 0.10.2 drops the ring's fences early, and then computes one chunk for all that are alike.
        options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if jax.default_backend() == "cpu" else None
        with jax.set_mesh(Mesh(jax.local_devices()[:1], "one")):
            operands = [self._random_operands(each) for each in self.sizes]
            return partial(jax.jit(all_products).lower(operands).compile(options), operands)

    def _random_operands(self, each: Sizes) -> Arrays:
        def random(seed: int, *shape: int) -> jax.Array:  # A GPU multiplies zeros faster.
            return jax.random.normal(jax.random.key(seed), shape, self.plan.dtype)

        tokens = each.ranks * each.rows
        weights = (each.hidden, each.features) if each.gathers else (each.features, each.hidden)
        return {
            "rank": jnp.int32(0),
            "weights": random(0, *weights),
            "narrow": random(1, 1, each.rows, each.hidden),
            "again": random(2, 1, each.rows, each.hidden),
            "gathered": random(3, 1, tokens, each.hidden),
            "wide": random(4, 1, tokens, each.features),
            "chunks": tuple(random(5 + i, 1, each.rows, each.features) for i in range(each.ranks)),
        }
