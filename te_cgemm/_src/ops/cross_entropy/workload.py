"""The loss that `check`, `bench` and `explain` run. Its vocabulary is the layers' number of output features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from te_cgemm._src.core.mesh import DP_AXIS, TPSP_AXIS
from te_cgemm._src.core.workload.base import Arrays, Trial, Workload
from te_cgemm._src.core.workload.fields import Field
from te_cgemm._src.core.workload.sample import Expected, choose_positions
from te_cgemm._src.ops.cross_entropy import oracle
from te_cgemm._src.ops.cross_entropy.api import linear_cross_entropy
from te_cgemm._src.ops.linear.workload import SEQ_SHARDED

_Z_LOSS = 0.05  # Far more than is usual, so that `check` sees an error in its term.
_IGNORED_SHARE = 0.1  # About this many tokens have no label.


@dataclass(frozen=True)
class LossWorkload(Workload):
    reduction: str = "mean"

    @property
    def flops(self) -> int:
        shapes = self.shapes
        return (6 if self.backward else 2) * shapes.batch * shapes.sequence * shapes.hidden * shapes.ffn

    @cached_property
    def fields(self) -> dict[str, Field]:
        shapes = self.shapes
        lowest = -_IGNORED_SHARE * shapes.ffn
        highest = shapes.ffn - 1
        deviation = (highest - lowest) / math.sqrt(12)
        labels = self.field(
            "labels", (shapes.batch, shapes.sequence), (DP_AXIS, None), deviation, (lowest + highest) / 2
        )
        return {
            "x": self.field("x", (shapes.batch, shapes.sequence, shapes.hidden), SEQ_SHARDED, mean=0.25),
            "kernel": self.field("kernel", (shapes.hidden, shapes.ffn), (None, TPSP_AXIS), shapes.hidden**-0.5),
            "labels": replace(labels, dtype=jnp.dtype("int32")),
        }

    @property
    def cotangent(self) -> Field:
        """The loss's cotangent. In `check` there is one for each token, and the mean gets their sum."""
        if not self.for_check:
            return Field("cotangent", (), (), jnp.dtype("float32"), self.seed)
        x = self.fields["x"]
        mean = min(1, 1024 / math.prod(x.shape[:2]))  # They add up to about a thousand, which float16 holds.
        return Field("cotangent", (*x.shape[:2], 1), x.spec, jnp.dtype("float32"), self.seed, mean / 2, mean)

    def apply(self, operands: Arrays, collective: bool, state: None = None) -> jax.Array:
        z_loss = _Z_LOSS if self.for_check else 0.0
        loss = linear_cross_entropy(
            operands["x"], operands["kernel"], operands["labels"], z_loss=z_loss, reduction=self.reduction
        )
        return jnp.broadcast_to(loss[..., None], self.cotangent.shape) if self.for_check else loss

    def variants_to_check(self) -> Sequence[Workload]:
        """Return one reduction for each of the two derivative rules."""
        return [replace(self, reduction=reduction) for reduction in ("none", "mean")]

    def trials(self) -> Sequence[Trial]:
        """Return a trial with all labels, and one for the oracle, in which only a sample of the tokens has one."""
        case = f"{self.kind}-{self.reduction}-{self.dtype}"
        operands = self.operands()
        cotangent = self.cotangent.placed_on(self.mesh)
        is_sampled = np.isin(np.arange(self.shapes.sequence), self._positions)
        labels = np.where(is_sampled, self.fields["labels"].take(), np.int32(-1))
        sampled = jax.make_array_from_callback(labels.shape, operands["labels"].sharding, labels.__getitem__)
        expected = self._expected(labels[:, self._positions])
        return [
            Trial(case, (operands, cotangent)),
            Trial(case, ({**operands, "labels": sampled}, cotangent), expected.pair),
        ]

    @property
    def oracle_tokens(self) -> int:
        return self.shapes.batch * len(self._positions)

    def backends_to_time(self) -> Sequence[str]:
        return ()

    @cached_property
    def _positions(self) -> np.ndarray:
        return choose_positions(self.shapes, self.mesh.shape[TPSP_AXIS], self.seed)

    def _expected(self, labels: np.ndarray) -> Expected:
        sample = (slice(None), self._positions)
        count = max(1, int((labels >= 0).sum()))
        is_mean = self.reduction == "mean"
        if is_mean:
            cotangent = np.full(labels.shape, self.cotangent.take().sum(dtype=np.float64) / count)
        else:
            cotangent = self.cotangent.take(sample)[..., 0]
        x = self.fields["x"].take(sample)
        kernel = self.fields["kernel"].take()
        results = oracle.cross_entropy(x, kernel, labels, cotangent, _Z_LOSS)
        output = np.full(labels.shape, results["output"].sum() / count) if is_mean else results["output"]
        blocks = np.split(results["d_kernel"], self.mesh.shape[TPSP_AXIS], axis=1)
        by_block = {("d_kernel", i * block.shape[1]): block for i, block in enumerate(blocks)}
        return Expected(self._positions, {"output": output[..., None], "d_x": results["d_x"]}, by_block)
