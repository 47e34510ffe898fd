"""The loss that `check`, `bench` and `explain` run. Its vocabulary is the layers' number of output features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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

# Far stronger than is usual, so that `check` sees an error in any of their terms.
_CHECKED_OPTIONS: dict[str, Any] = {"z_loss": 0.05, "softcap": 4.0, "label_smoothing": 0.2}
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
        fields = {
            "x": self.field("x", (shapes.batch, shapes.sequence, shapes.hidden), SEQ_SHARDED, mean=0.25),
            "kernel": self.field("kernel", (shapes.hidden, shapes.ffn), (None, TPSP_AXIS), shapes.hidden**-0.5),
            "labels": replace(labels, dtype=jnp.dtype("int32")),
        }
        return fields | {"bias": self.field("bias", (shapes.ffn,), (TPSP_AXIS,), 0.5)} if self.for_check else fields

    @property
    def cotangent(self) -> Field:
        """The loss's cotangent. In `check` there is one for each token, and the mean gets their sum."""
        if not self.for_check:
            return Field("cotangent", (), (), jnp.dtype("float32"), self.seed)
        x = self.fields["x"]
        mean = min(1, 1024 / math.prod(x.shape[:2]))  # They add up to about a thousand, which float16 holds.
        return Field("cotangent", (*x.shape[:2], 1), x.spec, jnp.dtype("float32"), self.seed, mean / 2, mean)

    def apply(self, operands: Arrays, collective: bool, state: None = None) -> jax.Array:
        arguments: dict[str, Any] = {**operands, **(_CHECKED_OPTIONS if self.for_check else {})}
        loss = linear_cross_entropy(**arguments, reduction=self.reduction)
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
        results = oracle.cross_entropy(
            x, kernel, labels, cotangent, bias=self.fields["bias"].take(), **_CHECKED_OPTIONS
        )
        output = np.full(labels.shape, results["output"].sum() / count) if is_mean else results["output"]
        by_block = {
            (name, i * block.shape[-1]): block
            for name in ("d_kernel", "d_bias")
            for i, block in enumerate(np.split(results[name], self.mesh.shape[TPSP_AXIS], axis=-1))
        }
        return Expected(self._positions, {"output": output[..., None], "d_x": results["d_x"]}, by_block)
