"""One device's share of a layer, taken apart: its GEMMs without transfers, and its collectives without GEMMs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from te_cgemm.backends.estimates import Estimate
from te_cgemm.backends.gemms import Gemms
from te_cgemm.backends.links import ImaginedLinks, Links
from te_cgemm.benchmarks.workloads import LayerWorkload
from te_cgemm.mesh import TPSP_AXIS
from te_cgemm.plan import Plan, WeightRequest, make_plan
from te_cgemm.quantization.sets import noop_quantizer_set
from te_cgemm.selection.choice import Strategy, choose

Call = Callable[[], Any]
Arrays = dict[str, Any]


@dataclass(frozen=True)
class Share:
    """The products of one rank, on the first local device."""

    workload: LayerWorkload
    plan: Plan
    sizes: Sequence[Estimate]

    @staticmethod
    def of(workload: LayerWorkload) -> "Share":
        kernels = [(name, each.shape) for name, each in workload.operands.items() if name.startswith("kernel")]
        requests = [
            WeightRequest(name, op, shape, 1, (None,)) for (name, shape), op in zip(kernels, workload.ops, strict=True)
        ]
        tokens = (workload.shapes.batch, workload.shapes.sequence)
        plan = make_plan(workload.mesh, tokens, (), False, requests, jnp.dtype(workload.dtype))
        return Share(workload, plan, [Estimate.of(plan, [weight], len(requests) == 1) for weight in plan.weights])

    def whole_gemms(self) -> Call:
        """One library GEMM for each product and gradient."""

        def run(each: Estimate, a: Arrays) -> Any:
            gemms, dtype = Gemms(), self.plan.dtype
            x, dy = (a["gathered"], a["wide"]) if each.gathers else (a["wide"], a["gathered"])
            grads = [gemms.input_grad(dy, a["kernel"], dtype), gemms.kernel_grad(x, dy, dtype)]
            return gemms.output(x, a["kernel"], dtype), grads * self.workload.backward

        return self._prepare([run] * len(self.sizes))

    def alone(self, link_bandwidth: float) -> Call:
        """All that the backends in use compute, with their copies and sums, and no other rank."""

        def run(strategy: Strategy, each: Estimate, a: Arrays) -> Any:
            links, in_order = (
                ImaginedLinks(self.plan.group, a["rank"], a["gathered"], link_bandwidth),
                strategy.in_order,
            )
            forward, backward = replace(strategy.forward, links=links), replace(strategy.backward, links=links)
            wide = (a["wide"],) if in_order else a["chunks"]
            if each.gathers:
                y: Any = forward.gather_gemm(a["narrow"], a["kernel"], in_order)
                grads: Any = backward.gather_gemm_grads(a["again"], a["kernel"], wide)
            else:
                y, grads = (
                    forward.gemm_scatter(wide, a["kernel"]),
                    backward.gemm_scatter_grads(wide, a["kernel"], a["narrow"]),
                )
            return y, [grads[0], grads[1].astype(self.plan.dtype)] * self.workload.backward

        strategies = choose(self.plan, [noop_quantizer_set] * len(self.sizes))
        return self._prepare([partial(run, strategy) for strategy in strategies])

    @property
    def link_bytes(self) -> int:
        """What one rank sends. An all-gather's backward pass scatters one gradient and gathers again for the other."""
        return sum(
            (each.ring_size - 1) * each.narrow_bytes * (1 + self.workload.backward * (1 + each.gathers))
            for each in self.sizes
        )

    def collectives(self) -> Call:
        """The plain all-gathers and reduce-scatters of the layer, on the whole mesh."""
        mesh, links = self.workload.mesh, Links(self.plan.group)
        moves = [
            (each, gathers)
            for each in self.sizes
            for gathers in (each.gathers, not each.gathers)[: 1 + self.workload.backward]
        ]
        spec = jax.P(mesh.axis_names)
        shapes = [(mesh.size * each.rows * (1 if gathers else each.ring_size), each.hidden) for each, gathers in moves]
        arrays = jax.jit(
            lambda: [jnp.ones(shape, self.plan.dtype) for shape in shapes], out_shardings=jax.NamedSharding(mesh, spec)
        )()

        def move(arrays: list[jax.Array]) -> list[jax.Array]:
            return [
                (links.gather if gathers else links.scatter)(array, 0)
                for array, (_, gathers) in zip(arrays, moves, strict=True)
            ]

        return partial(jax.jit(jax.shard_map(move, mesh=mesh, in_specs=spec, out_specs=spec)), arrays)

    def _prepare(self, runs: Sequence[Callable[[Estimate, Arrays], Any]]) -> Call:
        def all_products(operands: Sequence[Arrays]) -> list[Any]:
            return [run(each, a) for run, each, a in zip(runs, self.sizes, operands, strict=True)]

        with jax.set_mesh(Mesh(jax.local_devices()[:1], "one")):
            operands = [self._random_operands(each) for each in self.sizes]
            return partial(jax.jit(all_products).lower(operands).compile(), operands)

    def _random_operands(self, each: Estimate) -> Arrays:
        def random(seed: int, *shape: int) -> jax.Array:  # A GPU multiplies zeros faster.
            return jax.random.normal(jax.random.key(seed), shape, self.plan.dtype)

        tokens = each.ring_size * each.rows
        kernel = (each.hidden, each.features) if each.gathers else (each.features, each.hidden)
        return {
            "rank": jnp.int32(0),
            "kernel": random(0, *kernel),
            "narrow": random(1, 1, each.rows, each.hidden),
            "again": random(2, 1, each.rows, each.hidden),
            "gathered": random(3, 1, tokens, each.hidden),
            "wide": random(4, 1, tokens, each.features),
            "chunks": tuple(random(5 + i, 1, each.rows, each.features) for i in range(each.ring_size)),
        }


def imagined_mesh(tpsp: int) -> Any:
    """A TPSP group of devices like the first local one."""
    device = Mesh(jax.local_devices()[:1], "one").abstract_mesh.abstract_device
    return AbstractMesh((1, tpsp), ("data", TPSP_AXIS), abstract_device=device)
