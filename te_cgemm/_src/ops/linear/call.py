"""A dense layer or an MLP, as dispatch asks about it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp

from te_cgemm._src.core.call import Call, Likeness, Proposal, propose_by_model
from te_cgemm._src.core.choice import BACKWARD, FORWARD, PLAIN, BackendConfig, Choice, Knob, everywhere
from te_cgemm._src.core.dispatch import refusals_of
from te_cgemm._src.core.mesh import TPSP_AXIS
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.hardware.known import hardware_of, kind_of
from te_cgemm._src.ops.linear import MLP, OP, backends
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
    is_hook: bool

    @staticmethod
    def of(plan: Plan, projections: Sequence[Projection]) -> "LinearCall":
        # A plain dot has no part in an overlap scope, no use for gathered weights, and no place in a user's shard_map.
        is_bound = (
            plan.in_overlap_scope
            or bool(plan.mesh.manual_axes)
            or any(projection.quantizers or projection.weights.gathered is not None for projection in projections)
        )
        # Under context parallelism, XLA may repeat a plain dot's work on the devices that split the sequence.
        may_be_plain = not (is_bound or plan.is_context_parallel)
        is_hook = all(projection.is_hook for projection in projections)
        products = products_of(projections)
        fallback = fallback_reason(plan)
        return LinearCall(plan.mesh, plan.tokens.shape, products, plan, may_be_plain, is_hook, fallback=fallback)

    @property
    def can_take_turns(self) -> bool:
        return self.plan.group.size > 1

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
        plain_backend = everywhere(PLAIN, len(self.products))
        if proposal.choice is None and not self.may_be_plain:
            proposal = proposal._replace(choice=plain_backend)
        elif proposal.choice == plain_backend and self.may_be_plain and self.is_hook:
            # If the model does not split its residual by sequence, XLA needs one all-reduce where we need three moves.
            proposal = proposal._replace(choice=None)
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

    def likeness(self) -> Likeness:
        plan = self.plan
        first, *rest = sizes_of(plan, in_order=True)
        batch = math.prod(plan.local_token_shape[: plan.tokens.sequence_dim])
        sequence = first.tokens // batch
        width = (rest or [first])[0].features * first.ranks
        if rest:
            kind = MLP
        else:
            owns_input = first.gathers and not plan.may_have_siblings
            kind = f"{'layernorm_dense' if owns_input else 'dense'}-{self.products[0].collective}"
        inputs, outputs = (first.hidden, width) if first.gathers else (width, first.hidden)
        shapes = Shapes(inputs, outputs, batch, sequence, gated=first.features * first.ranks > width)
        return Likeness(kind, shapes, {TPSP_AXIS: plan.group.axes})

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
