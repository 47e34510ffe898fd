"""The record of what dispatch has chosen, for the commands and for `explain`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from jax.extend import source_info_util

from te_cgemm._src.config import contexts
from te_cgemm._src.core.annotations import layers_in
from te_cgemm._src.core.call import Call, Product
from te_cgemm._src.core.choice import BACKWARD, FORWARD, BackendConfig, Choice


@dataclass(frozen=True)
class Decision:
    """The backends of one product of one call."""

    product: Product
    tokens: tuple[int, ...]
    configs: tuple[BackendConfig, ...]
    reason: str
    call: Call | None = field(compare=False)  # None if no plan could be made.
    layer: str = field(compare=False)  # The path of the module that made the call, as far as it is known.

    @property
    def forward(self) -> str:
        return self.configs[FORWARD].name

    @property
    def backward(self) -> str:
        return self.configs[BACKWARD].name

    def to_json(self) -> dict[str, Any]:
        return {
            "op": self.product.collective,
            "tokens": self.tokens,
            "kernel": self.product.weights_shape,
            "forward": self.forward,
            "backward": self.backward,
            "reason": self.reason,
            "tunings": [dict(config.tuning) for config in self.configs],
        }


@dataclass(eq=False)
class _Log:
    decisions: list[Decision] = field(default_factory=list)


@contextmanager
def recording_decisions() -> Iterator[list[Decision]]:
    """Collect the decisions that are made inside. Jitted functions are traced afresh, so that none is missed."""
    log = _Log()
    with contexts.decision_log(log):
        yield log.decisions


def record(
    call: Call | None, products: Sequence[Product], tokens: tuple[int, ...], choice: Choice, reason: str
) -> None:
    if log := contexts.decision_log.value:
        layer = "/".join(layers_in(str(source_info_util.current_name_stack())))
        for product, configs in zip(products, choice, strict=True):
            log.decisions.append(Decision(product, tokens, configs, reason, call, layer))
