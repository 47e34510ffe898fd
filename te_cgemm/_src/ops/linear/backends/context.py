"""What the derivative rule hands a backend for one pass on one device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as fence
from jax.typing import DTypeLike

from te_cgemm._src.core.collectives import Collectives
from te_cgemm._src.core.fences import after
from te_cgemm._src.ops.linear.gemms import Gemms
from te_cgemm._src.ops.linear.plan import Plan


@dataclass(frozen=True)
class Context:
    plan: Plan
    gemms: Gemms
    collectives: Collectives
    # In the backward pass of an `OverlapScope`, it is ready once a GEMM that can hide a transfer has run.
    wgrad_done: jax.Array | None = None
    # It takes this device's term of the wgrad to the gradients of the stored weights.
    dp_all_reduce: Callable[[jax.Array], Any] = jnp.asarray

    @property
    def ranks(self) -> int:
        return self.plan.group.size

    @property
    def partial_dtype(self) -> DTypeLike:
        """The dtype in which partial sums cross the link."""
        return self.accumulator_dtype if self.plan.reduce_in_float32 else self.plan.dtype

    @property
    def accumulator_dtype(self) -> DTypeLike:
        return jnp.promote_types(self.plan.dtype, jnp.float32)

    def dgrad_beside_all_reduce(
        self, wgrad: jax.Array, dy: jax.Array, weights: jax.Array, dtype: DTypeLike
    ) -> tuple[jax.Array, Any]:
        """Return the dgrad, and the wgrad's all-reduce over DP, which runs beside that GEMM."""
        wgrad, dy = fence((wgrad, dy))
        reduced = self.dp_all_reduce(wgrad)
        dgrad = self.gemms.dgrad(dy, weights, dtype)
        # The all-reduce must be over before the next transfer, or XLA moves it behind that.
        return after(dgrad, reduced), reduced

    def pinned(self, grads: Any) -> Any:
        """Return a reduce-scatter's dgrad and wgrad, fenced together unless an `OverlapScope` defers the wgrad.

        Otherwise XLA puts the wgrad off until a later transfer needs it, and the gathered dy stays in memory.
        """
        return grads if self.plan.in_overlap_scope else fence(grads)
