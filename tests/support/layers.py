"""Layers with random operands, and what the oracle says of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import te_cgemm as te
from te_cgemm._src.core.choice import everywhere
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.ops.linear import oracle
from te_cgemm._src.ops.linear.workload import footprints_of
from te_cgemm._src.tools import hlo
from te_cgemm._src.tools.check.evidence import backend_problems

AG = te.CollectiveOpSet.create(te.CollectiveOp.ALL_GATHER)
RS = te.CollectiveOpSet.create(te.CollectiveOp.REDUCE_SCATTER)
NONE = te.noop_collective_op_set
OP_SETS = {"all_gather": AG, "reduce_scatter": RS}
DP, TP = "data", "tensor_sequence"
LAST = ((-1,), (0,))
LIMITS = {"float32": 1e-5, "float16": 2.5e-3, "bfloat16": 2e-2}


def mesh_of(dp, tpsp, **options):
    count = dp * tpsp * options.get("fsdp", 1)
    return te.make_mesh(dp=dp, tpsp=tpsp, devices=jax.devices()[:count], **options)


def normal(seed, shape, dtype="float32", scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(jnp.dtype(dtype))


def place(array, mesh, spec):
    """Shard each dim as far as its length allows."""
    entries = [(entry,) if isinstance(entry, str) else entry or () for entry in spec]
    sizes = [int(np.prod([mesh.shape[axis] for axis in axes])) for axes in entries]
    fitted = [
        entry if length % size == 0 else None for entry, size, length in zip(spec, sizes, array.shape, strict=False)
    ]
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P(*fitted)), array.__getitem__)


def assert_close(actual, expected, limit, name="value"):
    """Every shard that this process holds, against the tensor's largest entry."""
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    for shard in jnp.asarray(actual).addressable_shards:
        error = np.abs(np.asarray(shard.data, np.float64) - expected[shard.index]).max()
        assert error <= limit * np.abs(expected).max(), f"{name} on {shard.device}: {error / np.abs(expected).max()}"


def collectives_in(compiled, where=lambda op_name: True):
    instructions = hlo.parse(compiled.as_text().splitlines()).instructions()
    return Counter(each.collective for each in instructions if each.collective and where(each.op_name))


def ring_permutes(tpsp, rings, regathers):
    """The right numbers of permutes. On CPU, JAX 0.10.2 ignores the barrier that keeps two gathers of x apart."""
    merged = regathers and jax.__version_info__ < (0, 12)
    return {(tpsp - 1) * rings, (tpsp - 1) * (rings - merged)}


@dataclass
class Layer:
    apply: Callable  # Takes the operands by name.
    operands: dict
    specs: dict
    cotangent: np.ndarray
    expected: dict

    def placed(self, mesh):
        return {name: place(array, mesh, self.specs[name]) for name, array in self.operands.items()}

    def step(self, operands):
        output, pull_back = jax.vjp(lambda named: self.apply(**named), operands)
        cotangent = jnp.asarray(self.cotangent)
        if (sharding := jax.typeof(output).sharding).mesh.explicit_axes:
            cotangent = jax.reshard(cotangent, sharding)
        return {"output": output} | {f"d_{name}": grad for name, grad in pull_back(cotangent)[0].items()}

    def assert_matches(self, results):
        assert results.keys() == self.expected.keys()
        dtype = self.operands["x"].dtype
        assert results["output"].dtype == dtype
        for name, result in results.items():
            assert_close(result, self.expected[name], LIMITS[dtype.name], name)

    def verify(self, mesh, backend="ring"):
        """Compare the output and all gradients with the oracle, and return the compiled step."""
        with jax.set_mesh(mesh), te.use_backend(backend), jax.default_matmul_precision("highest"):
            operands = self.placed(mesh)
            compiled = jax.jit(self.step).lower(operands).compile()
            self.assert_matches(compiled(operands))
        return compiled


def wrapped(layer, transform):
    return replace(layer, apply=lambda **named: transform(lambda named: layer.apply(**named))(named))


def token_spec(ndim, sequence_first, batch, sequence):
    if ndim == 1:
        return [tuple(axis for axis in (batch, sequence) if axis)]
    return ([sequence, batch] if sequence_first else [batch, sequence]) + [None] * (ndim - 2)


def dense_layer(
    op_set, tokens=(4, 24), contracted=(48,), features=(72,), dtype="float32", split=0, batch=DP, tp=TP, **options
):
    """`split` numbers the feature dim (all-gather) or contracted dim (reduce-scatter) that TPSP splits."""
    operands = {
        "x": normal(0, tokens + contracted, dtype),
        "kernel": normal(1, contracted + features, dtype, np.prod(contracted) ** -0.5),
        "bias": normal(2, features, dtype),
    }
    gathers = not op_set.forward.is_reduce_scatter
    inner = [tp if not gathers and dim == split else None for dim in range(len(contracted))]
    outer = [tp if gathers and dim == split else None for dim in range(len(features))]
    leading = token_spec(len(tokens), options.get("transpose_batch_sequence"), batch, tp if gathers else None)
    dims = (tuple(range(-len(contracted), 0)), tuple(range(len(contracted))))
    cotangent = normal(3, tokens + features, dtype)
    return Layer(
        lambda x, kernel, bias: te.dense(x, kernel, bias, dims, collective_op_set=op_set, **options),
        operands,
        {"x": leading + inner, "kernel": inner + outer, "bias": outer},
        cotangent,
        oracle.dense(*operands.values(), cotangent, len(contracted)),
    )


def norm_operands(shape, dtype, norm_type):
    operands = {"x": normal(0, shape, dtype) + np.ones((), jnp.dtype(dtype)), "gamma": normal(4, shape[-1:], dtype)}
    return operands | ({"beta": normal(5, shape[-1:], dtype)} if norm_type == "layernorm" else {})


def mlp_layer(
    op_sets=(AG, RS),
    tokens=(4, 24),
    hidden=40,
    ffn=72,
    dtype="float32",
    norm_type="layernorm",
    activations=("silu", "linear"),
    gain=1.0,
    batch=DP,
    **options,
):
    operands = norm_operands((*tokens, hidden), dtype, norm_type) | {
        "kernel_1": normal(6, (hidden, len(activations), ffn), dtype, gain * hidden**-0.5),
        "bias_1": normal(7, (len(activations), ffn), dtype),
        "kernel_2": normal(8, (ffn, hidden), dtype, ffn**-0.5),
        "bias_2": normal(9, (hidden,), dtype),
    }
    specs = dict.fromkeys(operands, ()) | {"kernel_1": (None, None, TP), "bias_1": (None, TP), "kernel_2": (TP, None)}
    specs["x"] = token_spec(len(tokens), options.get("transpose_batch_sequence"), batch, TP)

    def apply(x, gamma, kernel_1, bias_1, kernel_2, bias_2, beta=None):
        weights = [kernel_1, kernel_2], [bias_1, bias_2]
        return te.layernorm_mlp(
            x, gamma, beta, *weights, norm_type, activation_type=activations, collective_op_sets=op_sets, **options
        )

    cotangent, o = normal(3, (*tokens, hidden), dtype), operands
    normed, pull_back = oracle.norm(
        o["x"], o["gamma"], o.get("beta"), norm_type, options.get("zero_centered_gamma", False)
    )
    expected = oracle.mlp(normed, [o["kernel_1"], o["kernel_2"]], [o["bias_1"], o["bias_2"]], cotangent, activations)
    return Layer(apply, operands, specs, cotangent, expected | pull_back(expected["d_x"]))


def call_of(layer, mesh):
    """The layer's call, as dispatch sees it."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), te.use_backend("xla"), recording_decisions() as decisions:
        jax.eval_shape(lambda operands: layer.apply(**operands), layer.operands)
    return decisions[0].call


def signs_against(backend, text, layer, mesh):
    """What `check` would say if this were the program that it had compiled for the backend."""
    call = call_of(layer, mesh)
    return backend_problems(
        text, footprints_of(call.plan, call.configure(everywhere(backend, len(call.products)), True))
    )
