"""A benchmark of grouped GEMMs under random routing, each beside a library GEMM that has the same FLOPs."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from te_cgemm._src.core.choice import Choice
from te_cgemm._src.core.workload.base import Thunk
from te_cgemm._src.ops.grouped_gemm.api import grouped_dense


@dataclass(frozen=True)
class GroupedShare:
    """One device's grouped GEMMs, for `bench --single-gpu`."""

    rows: int
    weights_shapes: Sequence[tuple[int, int, int]]  # [groups, k, n], all with the same number of groups.
    dtype: str
    backward: bool
    backends: Sequence[str] = ()
    unforced_name: str = "grouped"

    def whole_gemms(self) -> Thunk:
        with _on_one_device():
            operands = [(x, weights[0], dy) for x, weights, dy in self._operands]
            step = jax.jit(partial(self._step, jnp.dot))
            return partial(step.lower(operands).compile({"xla_gpu_enable_triton_gemm": False}), operands)

    def compile(self, link_bandwidth: float) -> Thunk:
        groups = self.weights_shapes[0][0]
        with _on_one_device():
            sizes = jnp.asarray(np.random.default_rng(0).multinomial(self.rows, [1 / groups] * groups), jnp.int32)
            step = jax.jit(lambda operands, sizes: self._step(partial(grouped_dense, group_sizes=sizes), operands))
            return partial(step.lower(self._operands, sizes).compile(), self._operands, sizes)

    def looped_back_bytes(self, choice: Choice) -> int:
        return 0

    @cached_property
    def _operands(self) -> list[list[jax.Array]]:
        """Each GEMM's input, weights and cotangent. They are random, because a GPU multiplies zeros faster."""
        operands = []
        for groups, k, n in self.weights_shapes:
            shapes = (self.rows, k), (groups, k, n), (self.rows, n)
            operands.append([jax.random.normal(jax.random.key(i), shape, self.dtype) for i, shape in enumerate(shapes)])
        return operands

    def _step(self, multiply: Callable[..., jax.Array], operands: Sequence[Sequence[jax.Array]]) -> list[Any]:
        results = []
        for x, weights, dy in operands:
            y, pull_back = jax.vjp(multiply, x, weights)
            results.append((y, pull_back(dy)) if self.backward else y)
        return results


def _on_one_device() -> contextlib.AbstractContextManager[object]:
    return jax.set_mesh(Mesh(jax.local_devices()[:1], "one"))
