"""The catalogue of layers that `check`, `bench` and `explain` run, with their operands and layouts."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.config.xla import compiler_options
from te_cgemm._src.fp8.autocast import autocast
from te_cgemm._src.fp8.recipes import RECIPES, current_recipe
from te_cgemm._src.fp8.sets import QuantizerSet, make_set
from te_cgemm._src.ops.dense import dense, gemm
from te_cgemm._src.ops.layernorm_dense import layernorm_dense
from te_cgemm._src.ops.layernorm_mlp import layernorm_mlp
from te_cgemm._src.partition.collectives import CollectiveOp, CollectiveOpSet
from te_cgemm._src.partition.layout import dividing, from_spec, to_spec
from te_cgemm._src.partition.mesh import DP_AXIS, TPSP_AXIS, make_mesh
from te_cgemm._src.tools.fields import Field
from te_cgemm._src.tools.models.shapes import Shapes
from te_cgemm._src.tools.request import MLP, Request

NARROW, WIDE = (DP_AXIS, TPSP_AXIS, None), (DP_AXIS, None, TPSP_AXIS)
_SETTLED_SCALE = 16  # Delayed scaling starts from a scale of 1, which a first step would raise to about this.
Arrays = Mapping[str, jax.Array]


@dataclass(frozen=True)
class Layer:
    """`kind` is "layernorm_mlp", or a dense function from hidden to ffn with its op, such as "gemm-all_gather"."""

    kind: str
    shapes: Shapes
    dtype: str
    mesh: Any  # Abstract for a rank that runs alone.
    backward: bool = True
    for_check: bool = False  # It has every bias, and its step takes a cotangent and also returns the output.
    seed: int = 0

    @property
    def ops(self) -> list[CollectiveOp]:
        return list(map(CollectiveOp, self.kind.split("-")[1:] or ("all_gather", "reduce_scatter")))

    @property
    def activations(self) -> tuple[str, ...]:
        return ("silu", "linear") if self.shapes.gated else ("gelu",)

    @property
    def flops(self) -> int:
        """Of the GEMMs, over all devices."""
        weights = sum(math.prod(each.shape) for name, each in self.fields.items() if name.startswith("kernel"))
        return (6 if self.backward else 2) * self.shapes.batch * self.shapes.sequence * weights

    @cached_property
    def fields(self) -> dict[str, Field]:
        s, count, gathers = self.shapes, len(self.activations), self.ops[0].is_all_gather
        fields = [self._field("x", (s.batch, s.sequence, s.hidden), NARROW if gathers else WIDE, mean=0.25)]
        if self.kind.startswith("layernorm"):
            fields += [self._field(name, (s.hidden,), (None,), 0.3, mean) for name, mean in (("gamma", 1), ("beta", 0))]
        matrices: dict[str, Any] = {"": ((s.hidden, s.ffn), (None, TPSP_AXIS) if gathers else (TPSP_AXIS, None))}
        if self.kind == MLP:
            matrices = {
                "_1": ((s.hidden, count, s.ffn), (None, None, TPSP_AXIS)),
                "_2": ((s.ffn, s.hidden), (TPSP_AXIS, None)),
            }
        for suffix, (shape, spec) in matrices.items():
            fields.append(self._field(f"kernel{suffix}", shape, spec, shape[0] ** -0.5))
            fields.append(self._field(f"bias{suffix}", shape[1:], spec[1:], 0.5 if suffix == "_1" else 1))
        return {each.name: each for each in fields if self.for_check or not each.name.startswith(("bias", "beta"))}

    @property
    def cotangent(self) -> Field:
        s, spec = self.shapes, WIDE if self.ops[-1].is_all_gather else NARROW
        return self._field("cotangent", (s.batch, s.sequence, s.hidden if self.kind == MLP else s.ffn), spec)

    @property
    def results(self) -> dict[str, Field]:
        """What the step returns, with the fields that have the same shapes and layouts."""
        output = {"output": self.cotangent} if self.for_check or not self.backward else {}
        return output | {f"d_{name}": field for name, field in self.fields.items() if self.backward}

    @property
    def operand_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: field.type_on(self.mesh) for name, field in self.fields.items()}

    def operands(self) -> Arrays:
        return {name: field.placed_on(self.mesh) for name, field in self.fields.items()}

    def step(self, collective: bool) -> Any:
        """A jitted function that gives the `results`, and FP8's next state, which is part of a step's cost."""

        def forward(operands: Arrays, fp8: Sequence[QuantizerSet] | None = None) -> jax.Array:
            return jax.lax.with_sharding_constraint(self.apply(operands, collective, fp8), jax.P(*self.cotangent.spec))

        def step(operands: Arrays, cotangent: jax.Array | None = None) -> tuple[Arrays, Any]:
            if not self.backward:
                return {"output": forward(operands)}, None
            y, pull_back = jax.vjp(forward, operands, self._quantizers())
            # As in training, the backward pass cannot start before the forward pass has ended.
            grads, state = pull_back(jnp.tanh(y) if cotangent is None else cotangent)
            return {name: grads.get(name.removeprefix("d_"), y) for name in self.results}, state

        shardings = {name: each.type_on(self.mesh).sharding for name, each in self.results.items()}
        return jax.jit(step, out_shardings=(shardings, None), compiler_options=compiler_options())

    def apply(self, o: Arrays, collective: bool, fp8: Sequence[QuantizerSet] | None = None) -> jax.Array:
        sets = [CollectiveOpSet.create(op if collective else CollectiveOp.NONE) for op in self.ops]
        fp8 = fp8 or self._quantizers()
        shared: dict[str, Any] = {"bias": o.get("bias"), "quantizer_set": fp8[0]}
        match self.kind.partition("-")[0]:
            case "dense":
                return dense(o["x"], o["kernel"], contracting_dims=((2,), (0,)), collective_op_set=sets[0], **shared)
            case "gemm":
                return gemm(o["x"], o["kernel"], collective_op=sets[0].forward, **shared)
            case "layernorm_dense":
                return layernorm_dense(o["x"], o["kernel"], o["gamma"], o["beta"], collective_op_set=sets[0], **shared)
        return layernorm_mlp(
            o["x"],
            o["gamma"],
            o.get("beta"),
            [o["kernel_1"], o["kernel_2"]],
            [o.get("bias_1"), o.get("bias_2")],
            "layernorm" if "beta" in o else "rmsnorm",
            dot_1_input_axes=NARROW,
            dot_2_input_axes=WIDE,
            activation_type=self.activations,
            collective_op_sets=sets,
            quantizer_sets=fp8,
        )

    def _quantizers(self) -> list[QuantizerSet]:
        sets = [make_set(current_recipe(), lambda name, initial: initial * _SETTLED_SCALE) for _ in self.ops]
        # In training the state is an argument, which XLA cannot fold into constants.
        return jax.lax.optimization_barrier(sets) if jax.tree.leaves(sets) else sets

    def _field(self, name: str, shape: Any, spec: Any, deviation: float = 1, mean: float = 0) -> Field:
        fitted = tuple(to_spec(dividing(from_spec(spec, len(shape)), shape, self.mesh)))
        return Field(name, shape, fitted, jnp.dtype(self.dtype), self.seed, deviation, mean)


def arrange(request: Request, devices: Sequence[Any] | None = None) -> tuple[jax.sharding.Mesh, Shapes, dict[str, Any]]:
    """A request's mesh and shapes on `devices` or on the whole job's, and what every report says of them."""
    count, first = len(devices or jax.devices()), (devices or jax.local_devices())[0]
    (dp, fsdp, tpsp), platform = request.mesh(count), "cpu" if first.platform == "cpu" else "gpu"
    mesh = make_mesh(dp, tpsp, fsdp=fsdp, ep=request.ep(count), devices=devices)
    about = {"platform": platform, "device": first.device_kind, "jax": jax.__version__, "mesh": dict(mesh.shape)}
    return mesh, request.shapes(count, platform), about | {"processes": jax.process_count()}


def recipe_of(request: Request) -> contextlib.AbstractContextManager[None]:
    return autocast(bool(request.quantize_recipe), request.quantize_recipe and RECIPES[request.quantize_recipe]())
