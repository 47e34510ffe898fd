"""A call of `linear_cross_entropy`, as dispatch asks about it."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from te_cgemm._src.core.call import NO_COLLECTIVE, Call, Likeness, Product, Proposal
from te_cgemm._src.core.choice import PLAIN, everywhere
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.mesh import TPSP_AXIS
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.ops.cross_entropy import OP
from te_cgemm._src.ops.linear.fallback import fallback_reason
from te_cgemm._src.ops.linear.plan import Plan


@dataclass(frozen=True)
class LossCall(Call):
    op = OP

    plan: Plan | None  # None without a mesh.
    dtype: np.dtype

    @staticmethod
    def of(plan: Plan | None, x: jax.Array, weights: jax.Array) -> "LossCall":
        if plan is None:
            return LossCall(None, x.shape[:-1], (Product(NO_COLLECTIVE, weights.shape),), None, x.dtype)
        fallback = fallback_reason(plan)
        if fallback and not fallback.remedy:  # An awkward size is no reason to risk whole logits, which may not fit.
            fallback = None
        product = Product(CollectiveOp.ALL_GATHER.value, weights.shape)
        return LossCall(plan.mesh, x.shape[:-1], (product,), plan, x.dtype, fallback=fallback)

    def describe(self) -> dict[str, Any]:
        plan = self.plan
        hidden, vocabulary = plan.local_widths(plan.weights) if plan else self.products[0].weights_shape
        tokens = math.prod(plan.local_token_shape if plan else self.tokens)
        product = {"op": OP.name, "tokens_per_chunk": tokens, "hidden": hidden, "features": vocabulary}
        return {"tpsp": plan.group.size if plan else 1, "dtype": self.dtype.name, "products": [product]}

    def propose(self) -> Proposal:
        return Proposal(everywhere(PLAIN, 1), "the loss runs them in pieces, on any backend")

    def likeness(self) -> Likeness:
        description = self.describe()
        tpsp = description["tpsp"]
        (product,) = description["products"]
        shapes = Shapes(product["hidden"], product["features"] * tpsp, 1, product["tokens_per_chunk"] * tpsp)
        return Likeness(OP.layers[0].name, shapes, {TPSP_AXIS: self.plan.group.axes if self.plan else ()})
