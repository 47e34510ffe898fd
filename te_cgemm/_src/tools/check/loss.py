"""Checking `linear_cross_entropy`, with the layers' output features as its vocabulary."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.config.contexts import collectives_off
from te_cgemm._src.ops.cross_entropy import linear_cross_entropy
from te_cgemm._src.partition.mesh import DP_AXIS, TPSP_AXIS
from te_cgemm._src.tools.check import oracle
from te_cgemm._src.tools.check.compare import LIMITS, Comparison
from te_cgemm._src.tools.check.sample import Expected
from te_cgemm._src.tools.check.shards import compare_everywhere, same_shard_of
from te_cgemm._src.tools.fields import Field
from te_cgemm._src.tools.layers import Layer

REDUCTIONS = ("none", "mean")  # Each has a derivative rule of its own.
_Z_LOSS = 0.05  # Far more than is usual, so that an error in its term shows.
_IGNORED_SHARE = 0.1


@dataclass(frozen=True)
class LossCase:
    layer: Layer  # An all-gather layer, whose input and weights these are.
    reduction: str

    def compare(self, positions: np.ndarray) -> list[Comparison]:
        """With the reference on all tokens, and with the oracle when only those at `positions` have a label."""
        limit, ours, reference = LIMITS[self.layer.dtype], self._step(plain=False), self._step(plain=True)
        sampled = np.where(np.isin(np.arange(self.layer.shapes.sequence), positions), self._labels, -1)
        expected = self._oracle(positions, sampled[:, positions]).pair
        return [
            *compare_everywhere(ours(self._labels), same_shard_of(reference(self._labels)), "ours", "reference", limit),
            *compare_everywhere(ours(sampled), expected, "ours", "oracle", limit),
            *compare_everywhere(reference(sampled), expected, "the reference", "oracle", limit),
        ]

    @cached_property
    def _labels(self) -> np.ndarray:
        s = self.layer.shapes
        return np.random.default_rng(self.layer.seed).integers(
            -int(s.ffn * _IGNORED_SHARE), s.ffn, (s.batch, s.sequence), np.int32
        )

    @property
    def _cotangent(self) -> Field:
        """That of "mean" is their sum. They are positive, and add up to about a thousand, which float16 holds."""
        x = self.layer.fields["x"]
        mean = min(1, 1024 / math.prod(x.shape[:2]))
        return Field("cotangent", (*x.shape[:2], 1), x.spec, jnp.dtype("float32"), x.seed, mean / 2, mean)

    def _step(self, plain: bool) -> Any:
        mesh, fields = self.layer.mesh, self.layer.fields

        def step(x: jax.Array, kernel: jax.Array, labels: jax.Array, cotangent: jax.Array) -> dict[str, jax.Array]:
            def forward(x: jax.Array, kernel: jax.Array) -> jax.Array:
                with collectives_off(plain):
                    loss = linear_cross_entropy(x, kernel, labels, z_loss=_Z_LOSS, reduction=self.reduction)
                return jnp.broadcast_to(loss[..., None], cotangent.shape)

            output, pull_back = jax.vjp(forward, x, kernel)
            return dict(zip(like, (output, *pull_back(cotangent)), strict=True))

        like = {"output": self._cotangent, "d_x": fields["x"], "d_kernel": fields["kernel"]}
        jitted = jax.jit(step, out_shardings={name: each.type_on(mesh).sharding for name, each in like.items()})
        cotangent, x, kernel = (each.placed_on(mesh) for each in like.values())

        def on(labels: np.ndarray) -> Any:
            placed = jax.make_array_from_callback(
                labels.shape, jax.NamedSharding(mesh, jax.P(DP_AXIS)), labels.__getitem__
            )
            return jitted(x, kernel, placed, cotangent)

        return on

    def _oracle(self, positions: np.ndarray, labels: np.ndarray) -> Expected:
        fields, sampled, count = self.layer.fields, (slice(None), positions), max(1, int((labels >= 0).sum()))
        cotangent = self._cotangent.take(sampled)[..., 0]
        if self.reduction == "mean":
            cotangent = np.full(labels.shape, self._cotangent.take().sum(dtype=np.float64) / count)
        found = oracle.cross_entropy(fields["x"].take(sampled), fields["kernel"].take(), labels, cotangent, _Z_LOSS)
        output = found["output"] if self.reduction == "none" else np.full(labels.shape, found["output"].sum() / count)
        blocks = np.split(found["d_kernel"], self.layer.mesh.shape[TPSP_AXIS], axis=1)
        by_block = {("d_kernel", i * block.shape[1]): block for i, block in enumerate(blocks)}
        return Expected(positions, {"output": output[..., None], "d_x": found["d_x"]}, by_block)
