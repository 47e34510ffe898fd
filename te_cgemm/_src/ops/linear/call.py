"""A dense layer or an MLP, as dispatch asks about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp

from te_cgemm._src.core.call import Call, Proposal, propose_by_model
from te_cgemm._src.core.choice import BACKWARD, FORWARD, PLAIN, BackendConfig, Choice, Knob, everywhere
from te_cgemm._src.core.dispatch import refusals_of
from te_cgemm._src.hardware.known import hardware_of, kind_of
from te_cgemm._src.ops.linear import OP, backends
from te_cgemm._src.ops.linear.choices import needs_order, tuning_groups
from te_cgemm._src.ops.linear.fallback import fallback_reason
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.projection import Projection, products_of
from te_cgemm._src.ops.linear.search import fastest, with_settings
from te_cgemm._src.ops.linear.sizes import sizes_of

_HIDDEN_BY_OTHERS = "under overlap_with, other layers' GEMMs hide plain collectives in the backward pass"


@dataclass(frozen=True)
class LinearCall(Call):
    op = OP

    plan: Plan
    may_be_plain: bool  # Whether the plain dot is among its candidates.

    @staticmethod
    def of(plan: Plan, projections: Sequence[Projection]) -> "LinearCall":
        # A plain dot has no part in an overlap scope, no use for gathered weights, and no place in a user's shard_map.
        is_bound = (
            plan.in_overlap_scope
            or bool(plan.mesh.manual_axes)
            or any(projection.quantizers or projection.weights.gathered is not None for projection in projections)
        )
        products = products_of(projections)
        return LinearCall(plan.mesh, plan.tokens.shape, products, plan, not is_bound, fallback=fallback_reason(plan))

    def describe(self) -> dict[str, Any]:
        plan = self.plan
        products = [
            {
                "op": product.collective,
                "tokens_per_chunk": sizes.rows,
                "hidden": sizes.hidden,
                "features": sizes.features,
            }
            for product, sizes in zip(self.products, sizes_of(plan, in_order=True), strict=True)
        ]
        description = {"tpsp": plan.group.size, "dtype": jnp.dtype(plan.dtype).name, "products": products}
        recipes = [weights[0].recipe and weights[0].recipe.__name__ for weights in plan.products]
        return description | {"recipes": recipes} if any(recipes) else description

    def propose(self) -> Proposal:
        proposal = self._best_candidate()
        if proposal.choice is None and not self.may_be_plain:
            proposal = proposal._replace(choice=everywhere(PLAIN, len(self.products)))
        if self._defers_to_overlap_scope:
            proposal = proposal._replace(reason=f"{proposal.reason}; {_HIDDEN_BY_OTHERS}")
        return proposal

    def refusals(self, backend: str, forced: bool) -> list[str]:
        return backends.named(backend).refusals(self.plan, forced)

    def configure(self, choice: Choice, forced: bool) -> Choice:
        if self._defers_to_overlap_scope and not forced:
            choice = ((choice[0][FORWARD], BackendConfig(PLAIN)),)
        return with_settings(choice, self.plan, hardware_of(kind_of(self.mesh)))

    def knobs(self, backend: str) -> Sequence[Knob]:
        choice = everywhere(backend, len(self.products))
        sizes = sizes_of(self.plan, needs_order(choice))
        knobs = []
        for slots in tuning_groups(choice):
            product, direction = slots[0]
            tunings = backends.named(backend).tunings(self.plan.mesh, sizes[product], direction == BACKWARD)
            knobs.append(Knob(slots, tunings))
        return knobs

    @property
    def _defers_to_overlap_scope(self) -> bool:
        """Whether the backward pass is the scope's to order, so that only the forward backend is left to choose."""
        return self.plan.in_overlap_scope and len(self.products) == 1

    def _best_candidate(self) -> Proposal:
        passed_over = ""
        candidates = backends.LISTED if self.plan.group.size > 1 else ()
        for name in candidates:
            runtime = backends.named(name).runtime
            if runtime.is_preferred():
                choice = everywhere(name, len(self.products))
                if not (refused := refusals_of(self, choice, forced=False)):
                    return Proposal(choice, f"{name} is preferred, and can run this call")
                if runtime.is_present():
                    passed_over += refused
        proposal = propose_by_model(self, "TPSP", self.plan.group.size, partial(fastest, self.plan))
        return proposal._replace(reason=proposal.reason + passed_over)
