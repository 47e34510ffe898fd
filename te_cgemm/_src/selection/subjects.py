"""What the choice of a backend asks of a layer, and the dense layers' answers."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax.numpy as jnp

from te_cgemm._src.backends.base import Backend, Call
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.partition.plan import Plan, TokenPlan
from te_cgemm._src.selection.fastest import fastest
from te_cgemm._src.selection.picks import Choice


class Subject(Protocol):
    @property
    def plan(self) -> TokenPlan: ...

    @property
    def axis(self) -> str:
        """What users call its group's axis."""

    @property
    def products(self) -> list[tuple[str, tuple[int, ...]]]:
        """The collective and the weights' shape of each part that gets backends of its own."""

    def describe(self) -> dict[str, Any]:
        """What decides its speed: the sizes on one device, and not how its dims are grouped."""

    def problems(self, backend: type[Backend]) -> list[str]: ...

    def fastest(self, hardware: Hardware) -> tuple[Choice | None, str]: ...


@dataclass(frozen=True)
class DenseSubject:
    call: Call
    axis: str = "TPSP"

    @property
    def plan(self) -> Plan:
        return self.call.plan

    @property
    def products(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(weights[0].op.value, weights[0].shape) for weights in self.plan.products]

    def describe(self) -> dict[str, Any]:
        recipes = [each.x and type(each.x.recipe).__name__ for each in self.call.quantizers]
        return {
            "tpsp": self.plan.group.size,
            "dtype": jnp.dtype(self.plan.dtype).name,
            "products": [
                {"op": op, "tokens_per_chunk": each.rows, "hidden": each.hidden, "features": each.features}
                for (op, _), each in zip(self.products, self.call.sizes(in_order=True), strict=True)
            ],
        } | ({"recipes": recipes} if any(recipes) else {})

    def problems(self, backend: type[Backend]) -> list[str]:
        return backend.problems(self.call)

    def fastest(self, hardware: Hardware) -> tuple[Choice | None, str]:
        return fastest(self.call, hardware)
