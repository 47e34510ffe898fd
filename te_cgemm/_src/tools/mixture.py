"""The mixture of experts that `check`, `bench` and `explain` run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

from te_cgemm._src.config.contexts import collectives_off
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set
from te_cgemm._src.ops.moe import moe
from te_cgemm._src.partition.mesh import DP_AXIS, EP_AXIS, TPSP_AXIS
from te_cgemm._src.tools.fields import Field
from te_cgemm._src.tools.layers import Arrays, Layer
from te_cgemm._src.tools.request import MOE

_TOKENS = ((DP_AXIS, EP_AXIS), TPSP_AXIS, None)
# On these grids the logits are exact in any order of summation, so that all candidates route alike.
_GRAINS = {"x": 2.0**-5, "gate_kernel": 2.0**-8}


@dataclass(frozen=True)
class MixtureLayer(Layer):
    @property
    def flops(self) -> int:
        s = self.shapes
        return (6 if self.backward else 2) * s.batch * s.sequence * s.router.num_experts_per_tok * 3 * s.hidden * s.ffn

    @cached_property
    def fields(self) -> dict[str, Field]:
        s, experts = self.shapes, self.shapes.router.num_experts
        widths = {"wi_0_bias": s.ffn, "wi_1_bias": s.ffn, "wo_bias": s.hidden} if self.for_check else {}
        fields = [
            self._field("x", (s.batch, s.sequence, s.hidden), _TOKENS),
            self._field("gate_kernel", (s.hidden, experts), (None, None), s.hidden**-0.5),
            self._field("wi", (experts, s.hidden, 2 * s.ffn), (EP_AXIS, None, None), s.hidden**-0.5),
            self._field("wo", (experts, s.ffn, s.hidden), (EP_AXIS, None, None), s.ffn**-0.5),
            *(self._field(name, (experts, width), (EP_AXIS, None), 0.3) for name, width in widths.items()),
        ]
        return {each.name: each.on_grid(0 if self.for_check else _GRAINS.get(each.name, 0)) for each in fields}

    @property
    def cotangent(self) -> Field:
        return self._field("cotangent", self.fields["x"].shape, _TOKENS)

    def apply(self, o: Arrays, collective: bool, fp8: Sequence[QuantizerSet] | None = None) -> jax.Array:
        if collective:
            return self.block(o)[0]
        with collectives_off(True):
            return self.block(o)[0]

    def block(self, operands: Any, **options: Any) -> Any:
        fp8 = make_set(current_recipe(), lambda name, initial: initial)
        router: dict[str, Any] = self.shapes.router._asdict()
        router["use_pre_softmax"] = self.shapes.router.num_experts_per_tok == 1
        return moe(**operands, **router, quantizer_sets=(fp8, fp8), **options)


def layer_for(kind: str, *settings: Any) -> Layer:
    return (MixtureLayer if kind == MOE else Layer)(kind, *settings)
