"""`te-cgemm bench` on a mixture of experts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from te_cgemm._src.backends import AUTO, PORTABLE
from te_cgemm._src.ops.grouped_dense import grouped_dense
from te_cgemm._src.partition.mesh import EP_AXIS
from te_cgemm._src.tools.bench.layers import Candidate, Row, compile_candidate, time_candidates, time_if_right
from te_cgemm._src.tools.layers import Layer


def bench_mixture(layer: Layer, asked: Sequence[str], rounds: int, on_round: Callable[[], None]) -> Row:
    with jax.set_mesh(layer.mesh):
        build = partial(compile_candidate, layer, layer.operands())
        plain, others = build(None), {name: build(name) for name in asked or (PORTABLE, AUTO)}
    return time_if_right(layer, {"plain": plain}, others, rounds, on_round)


def bench_grouped_gemms(layer: Layer, rounds: int, on_round: Callable[[], None]) -> Row:
    """One device's two grouped GEMMs under random routing, against one library GEMM each of the same arithmetic."""
    s, dtype = layer.shapes, jnp.dtype(layer.dtype)
    groups = s.router.num_experts // layer.mesh.shape[EP_AXIS]
    rows = s.batch * s.sequence * s.router.num_experts_per_tok // layer.mesh.size

    def step(multiply: Any, operands: Any) -> Any:
        results = [(jax.vjp(multiply, x, weights), dy) for x, weights, dy in operands]
        return [(y, pull_back(dy)) if layer.backward else y for (y, pull_back), dy in results]

    def random(*shapes: tuple[int, ...]) -> list[jax.Array]:  # A GPU multiplies zeros faster.
        return [jax.random.normal(jax.random.key(seed), shape, dtype) for seed, shape in enumerate(shapes)]

    with jax.set_mesh(Mesh(jax.local_devices()[:1], "one")):
        grouped = [random((rows, k), (groups, k, n), (rows, n)) for k, n in ((s.hidden, 2 * s.ffn), (s.ffn, s.hidden))]
        sizes = jnp.asarray(np.random.default_rng(0).multinomial(rows, [1 / groups] * groups), jnp.int32)
        whole = [(x, weights[0], dy) for x, weights, dy in grouped]
        theirs = jax.jit(partial(step, jnp.dot)).lower(whole).compile({"xla_gpu_enable_triton_gemm": False})
        ours = jax.jit(lambda operands, sizes: step(partial(grouped_dense, group_sizes=sizes), operands))
        calls = {
            "gemm alone": partial(theirs, whole),
            "grouped": partial(ours.lower(grouped, sizes).compile(), grouped, sizes),
        }
    case = time_candidates(layer, {name: Candidate(call) for name, call in calls.items()}, rounds, on_round)
    for row in case["candidates"]:
        row["cost"] = row["seconds"] / case["candidates"][0]["seconds"]
    return case
