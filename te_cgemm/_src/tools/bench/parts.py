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
Operand = Callable[[tuple[int, ...]], jax.Array]  # A new one of this shape. That of no dims is the rank.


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
        plan = replace(plan, may_have_siblings=layer.kind == "dense-all_gather")
        return Share(layer, plan, [Sizes.of(plan, [weight], len(requests) == 1) for weight in plan.weights])

    def whole_gemms(self) -> Call:
        """One library GEMM for each product and gradient."""

        def run(each: Sizes, operand: Operand) -> Any:
            gemms, dtype, weights = Gemms(), self.plan.dtype, operand(_weights_shape(each))
            x, dy = (operand((1, each.tokens, width)) for width in weights.shape)
            grads = [gemms.input_grad(dy, weights, dtype), gemms.weights_grad(x, dy, dtype)]
            return gemms.output(x, weights, dtype), grads * self.layer.backward

        return self._prepare([run] * len(self.sizes))

    def alone(self, link_bandwidth: float) -> Call:
        """All that the backends in use compute, with their copies and sums, and no other rank."""

        def run(strategy: Strategy, each: Sizes, operand: Operand) -> Any:
            links = ImaginedLinks(self.plan.group, operand(()), operand, link_bandwidth)
            forward, backward = replace(strategy.forward, links=links), replace(strategy.backward, links=links)
            weights, narrow = operand(_weights_shape(each)), operand((1, each.rows, each.hidden))
            wide = tuple(operand((*part, each.features)) for i, part in enumerate(parts))
            if each.gathers:
                y: Any = forward.gather_gemm(narrow, weights, strategy.in_order)
                grads: Any = backward.gather_gemm_grads(operand(narrow.shape), weights, wide)
            else:
                y = forward.gemm_scatter(wide, weights)
                grads = backward.gemm_scatter_grads(wide, weights, narrow)
            return y, [grads[0], grads[1].astype(self.plan.dtype)] * self.layer.backward

        strategies = choose(self.plan, [noop_quantizer_set] * len(self.sizes))
        parts = self._wide_parts(strategies[0], link_bandwidth)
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

    def _wide_parts(self, strategy: Strategy, link_bandwidth: float) -> list[tuple[int, ...]]:
        """The token dims of each part in which the first product leaves a wide value."""
        sizes = self.sizes[0]
        if strategy.in_order:
            return [(1, sizes.tokens)]

        def first_product() -> Any:
            zeros = partial(jnp.zeros, dtype=self.plan.dtype)
            backend = replace(
                strategy.forward, links=ImaginedLinks(self.plan.group, jnp.int32(0), zeros, link_bandwidth)
            )
            return backend.gather_gemm(zeros((1, sizes.rows, sizes.hidden)), zeros(_weights_shape(sizes)), False)

        return [part.shape[:2] for part in jax.eval_shape(first_product)]

    def _prepare(self, runs: Sequence[Callable[[Sizes, Operand], Any]]) -> Call:
        """Each operand that a product asks for becomes an argument of its own, so that XLA cannot merge two GEMMs."""
        types: list[jax.ShapeDtypeStruct] = []

        def note(shape: tuple[int, ...]) -> jax.Array:
            types.append(jax.ShapeDtypeStruct(shape, self.plan.dtype if shape else jnp.int32))
            return jnp.zeros_like(types[-1])

        def all_products(operand: Operand) -> list[Any]:
            return [run(sizes, operand) for run, sizes in zip(runs, self.sizes, strict=True)]

        def with_arguments(operands: Sequence[jax.Array]) -> list[Any]:
            remaining = iter(operands)
            return all_products(lambda shape: next(remaining))

        # On CPU, JAX 0.10.2 drops the ring's fences early, and then computes one chunk for all that are alike.
        options = {"xla_disable_hlo_passes": "cse_barrier_expander"} if jax.default_backend() == "cpu" else None
        with jax.set_mesh(Mesh(jax.local_devices()[:1], "one")):
            jax.eval_shape(partial(all_products, note))
            operands = list(itertools.starmap(_random, enumerate(types)))
            return partial(jax.jit(with_arguments).lower(operands).compile(options), operands)


def _weights_shape(sizes: Sizes) -> tuple[int, int]:
    return (sizes.hidden, sizes.features) if sizes.gathers else (sizes.features, sizes.hidden)


def _random(seed: int, like: jax.ShapeDtypeStruct) -> jax.Array:
    """A GPU multiplies zeros faster."""
    return jax.random.normal(jax.random.key(seed), like.shape, like.dtype) if like.shape else jnp.int32(0)
