"""The dense layers and the MLP that `check`, `bench` and `explain` run."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax
from jax.lax import optimization_barrier as fence

from te_cgemm._src.core.annotations import Scope
from te_cgemm._src.core.choice import AUTO, PASSES, PLAIN, BackendConfig, Choice
from te_cgemm._src.core.collective_op import CollectiveOp, CollectiveOpSet
from te_cgemm._src.core.mesh import DP_AXIS, TPSP_AXIS
from te_cgemm._src.core.workload.base import Arrays, Thunk, Trial, Variant, Workload
from te_cgemm._src.core.workload.fields import Field
from te_cgemm._src.core.workload.footprint import Footprint, Footprints
from te_cgemm._src.core.workload.sample import choose_positions
from te_cgemm._src.fp8.recipes import current_recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set
from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.ops.linear import MLP, backends
from te_cgemm._src.ops.linear.api.dense import dense, gemm
from te_cgemm._src.ops.linear.api.layernorm_dense import layernorm_dense
from te_cgemm._src.ops.linear.api.layernorm_mlp import layernorm_mlp
from te_cgemm._src.ops.linear.call import LinearCall
from te_cgemm._src.ops.linear.choices import backends_in, covering_choices
from te_cgemm._src.ops.linear.one_rank import LinearShare
from te_cgemm._src.ops.linear.plan import Plan
from te_cgemm._src.ops.linear.sampled_oracle import run_oracle
from te_cgemm._src.ops.linear.variants import WINDOWED_EINSUM, forward_only, ring_variants

SEQ_SHARDED = (DP_AXIS, TPSP_AXIS, None)
FEATURE_SHARDED = (DP_AXIS, None, TPSP_AXIS)
_SETTLED_SCALE = 16  # Delayed scaling starts from a scale of 1, which a first step would raise to about this.


@dataclass(frozen=True)
class LinearWorkload(Workload):
    """A workload whose kind is the MLP, or a dense function from hidden to ffn with its collective."""

    @property
    def function(self) -> str:
        return self.kind.partition("-")[0]

    @property
    def ops(self) -> list[CollectiveOp]:
        if self.kind == MLP:
            return [CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER]
        return [CollectiveOp(self.kind.partition("-")[2])]

    @property
    def activations(self) -> tuple[str, ...]:
        return ("silu", "linear") if self.shapes.gated else ("gelu",)

    @property
    def plan(self) -> Plan:
        assert isinstance(self.call, LinearCall)
        return self.call.plan

    @property
    def flops(self) -> int:
        weights = sum(math.prod(field.shape) for name, field in self.fields.items() if name.startswith("kernel"))
        return (6 if self.backward else 2) * self.shapes.batch * self.shapes.sequence * weights

    @cached_property
    def fields(self) -> dict[str, Field]:
        hidden, ffn = self.shapes.hidden, self.shapes.ffn
        gathers = self.ops[0].is_all_gather
        x_shape = self.shapes.batch, self.shapes.sequence, hidden
        fields = [self.field("x", x_shape, SEQ_SHARDED if gathers else FEATURE_SHARDED, mean=0.25)]
        if self.kind.startswith("layernorm"):
            fields.append(self.field("gamma", (hidden,), (None,), deviation=0.3, mean=1))
            fields.append(self.field("beta", (hidden,), (None,), deviation=0.3))
        if self.kind == MLP:
            fields += self._weights("_1", (hidden, len(self.activations), ffn), (None, None, TPSP_AXIS), 0.5)
            fields += self._weights("_2", (ffn, hidden), (TPSP_AXIS, None), 1)
        else:
            fields += self._weights("", (hidden, ffn), (None, TPSP_AXIS) if gathers else (TPSP_AXIS, None), 1)
        return {field.name: field for field in fields if self.for_check or not field.name.startswith(("bias", "beta"))}

    @property
    def cotangent(self) -> Field:
        shapes = self.shapes
        spec = FEATURE_SHARDED if self.ops[-1].is_all_gather else SEQ_SHARDED
        features = shapes.hidden if self.kind == MLP else shapes.ffn
        return self.field("cotangent", (shapes.batch, shapes.sequence, features), spec)

    def initial_state(self) -> list[QuantizerSet]:
        sets = [make_set(current_recipe(), lambda name, initial: initial * _SETTLED_SCALE) for _ in self.ops]
        # In training the state is an argument, which XLA cannot fold into constants.
        return fence(sets) if jax.tree.leaves(sets) else sets

    def apply(self, operands: Arrays, collective: bool, state: Sequence[QuantizerSet] | None = None) -> jax.Array:
        op_sets = [CollectiveOpSet.create(op if collective else CollectiveOp.NONE) for op in self.ops]
        quantizers = state or self.initial_state()
        x = operands["x"]
        norm_type = "layernorm" if "beta" in operands else "rmsnorm"
        if self.kind == MLP:
            return layernorm_mlp(
                x,
                operands["gamma"],
                operands.get("beta"),
                [operands["kernel_1"], operands["kernel_2"]],
                [operands.get("bias_1"), operands.get("bias_2")],
                norm_type,
                dot_1_input_axes=SEQ_SHARDED,
                dot_2_input_axes=FEATURE_SHARDED,
                activation_type=self.activations,
                collective_op_sets=op_sets,
                quantizer_sets=quantizers,
            )
        kernel, bias = operands["kernel"], operands.get("bias")
        if self.function == "gemm":
            return gemm(x, kernel, bias, collective_op=op_sets[0].forward, quantizer_set=quantizers[0])
        if self.function == "dense":
            return dense(x, kernel, bias, ((2,), (0,)), collective_op_set=op_sets[0], quantizer_set=quantizers[0])
        norm = operands["gamma"], operands.get("beta")
        return layernorm_dense(
            x, kernel, *norm, bias, norm_type, collective_op_set=op_sets[0], quantizer_set=quantizers[0]
        )

    def trials(self) -> Sequence[Trial]:
        case = "-".join((self.function, *(op.value for op in self.ops), self.dtype))
        operands = self.operands()
        positions = choose_positions(self.shapes, self.mesh.shape[TPSP_AXIS], self.seed)
        activations = self.activations if self.kind == MLP else None
        expected = run_oracle(self.fields, self.cotangent, activations, self.mesh, positions)
        return [
            Trial(case, (operands, self.cotangent.placed_on(self.mesh))),
            Trial(case, (operands, self.cotangent.placed_on(self.mesh, only_at=positions)), expected.pair),
        ]

    @property
    def oracle_tokens(self) -> int:
        return self.shapes.batch * len(choose_positions(self.shapes, self.mesh.shape[TPSP_AXIS], self.seed))

    def choices_to_check(self) -> Sequence[Choice]:
        return covering_choices(len(self.ops))

    def footprints(self, choice: Choice) -> Sequence[Footprints]:
        return footprints_of(self.plan, choice)

    def stand_in_peers(self, choice: Choice) -> Mapping[str, tuple[str, str]]:
        found = {backend.name: backend.runtime.stand_in_peers(self.mesh) for backend in backends_in(choice)}
        return {name: peers for name, peers in found.items() if peers and self.plan.group.size > 1}

    def backends_to_time(self) -> Sequence[str]:
        present = [
            name for name in backends.LISTED if any(all_gather("timing", backends.named(name).runtime.is_present()))
        ]
        return sorted(present, key=lambda name: name != PLAIN)

    def parts_to_time(self) -> Mapping[str, Thunk]:
        if current_recipe():  # The parts stand for the layer only in its own dtype.
            return {}
        share = self.one_rank()
        return {"gemm alone": share.whole_gemms(), "collective alone": share.collectives(self.mesh)}

    def variants_to_time(self, choices: Mapping[str, Choice], symmetric_memory: bool) -> Iterator[Variant]:
        if self.backward and AUTO in choices:
            yield from forward_only(choices)
        if jax.default_backend() != "cpu":
            yield WINDOWED_EINSUM
            if AUTO in choices:
                yield from ring_variants(self.mesh, choices[AUTO], symmetric_memory)

    def one_rank(self) -> LinearShare:
        assert isinstance(self.call, LinearCall)
        return LinearShare(self.call, self.backward)

    def _weights(
        self, suffix: str, shape: tuple[int, ...], spec: Sequence[str | None], bias_deviation: float
    ) -> list[Field]:
        return [
            self.field(f"kernel{suffix}", shape, spec, deviation=shape[0] ** -0.5),
            self.field(f"bias{suffix}", shape[1:], spec[1:], deviation=bias_deviation),
        ]


def footprints_of(plan: Plan, choice: Choice) -> list[Footprints]:
    """Return the footprints of both passes of each product. With one rank, only their names must be there."""

    def footprint(config: BackendConfig, op: CollectiveOp, direction: str) -> Footprint:
        if plan.group.size == 1:
            return {}
        return backends.configured(config).footprint(plan, op.is_all_gather, direction == "backward")

    ops = [weights[0].op for weights in plan.products]
    return [
        {
            Scope(config.name, op.value, direction): footprint(config, op, direction)
            for config, direction in zip(pair, PASSES, strict=True)
        }
        for op, pair in zip(ops, choice, strict=True)
    ]
