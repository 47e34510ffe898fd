"""The layers on interpreted kernels. It is the shared suite, cut to what an interpreter has time for."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conformance import Backend, mean_of_two_trips, second_of_two
from fused import DroppedPartialSum
from jax.sharding import PartitionSpec as P
from layers import AG, DP, LAST, NONE, OP_SETS, RS, TP, assert_close, dense_layer, mesh_of, mlp_layer, normal, wrapped

import te_cgemm as te
from te_cgemm._src.kernels.sm90.collective_gemm.interpreter import Interpreter
from te_cgemm._src.tools.check import run
from te_cgemm._src.tools.request import CheckRequest

pytestmark = pytest.mark.interpreter

FUSED = Backend("fused")
each_op = pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)


def dense(op_set, tokens=(1, 24), dtype="bfloat16", **options):
    """With the same weights on each device for both ops, so that the interpreter compiles few kernels."""
    sizes = ((64,), (48,)) if op_set is AG else ((48,), (64,))
    return dense_layer(op_set, tokens, *sizes, dtype, **options)


@each_op
def test_dp_and_fsdp_with_eight_devices_in_a_process(op_set):
    layer = dense(op_set, (4, 24), batch=(DP, "fsdp"))
    layer.specs["kernel"] = ["fsdp", TP] if op_set is AG else [TP, "fsdp"]
    FUSED.verify(layer, 2, 2, fsdp=2, explicit=op_set is AG)


def test_an_mlp_in_float16_on_three_ranks_that_do_not_divide_the_sequence():
    FUSED.verify(mlp_layer(tokens=(1, 25), hidden=64, ffn=72, dtype="float16"), 1, 3)


@each_op
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: mean_of_two_trips(jax.checkpoint(f)), id="scan_of_remat", marks=pytest.mark.every_jax),
        pytest.param(second_of_two, id="vmap"),
    ],
)
def test_transformations(op_set, transform):
    FUSED.verify(wrapped(dense(op_set), transform), 1, 2)


@pytest.mark.parametrize(("manual", "check_vma"), [({DP}, True), ({DP, TP}, False)], ids=["dp", "all_unchecked"])
def test_inside_a_shard_map(manual, check_vma):
    def kept(spec):
        return P(*(axis if axis in manual else None for axis in spec))

    layer = dense(AG, (2, 24))
    layer.operands |= {name: layer.operands[name].astype("float32") for name in ("kernel", "bias")}
    specs = {"in_specs": ({name: kept(spec) for name, spec in layer.specs.items()},), "out_specs": kept([DP, None, TP])}
    FUSED.verify(wrapped(layer, lambda f: jax.shard_map(f, axis_names=manual, check_vma=check_vma, **specs)), 2, 2)


def test_eager_under_the_legacy_mesh_context():
    layer = dense(RS)
    with mesh_of(1, 2), te.use_backend("fused"):
        layer.assert_matches(layer.step(layer.operands))


@each_op
def test_one_rank_needs_no_kernel(op_set):
    assert "callback" not in FUSED.verify(dense(op_set, (2, 24)), 2, 1).as_text()


@each_op
def test_second_derivatives(op_set):
    def product(op_set, layer=dense(op_set)):  # noqa: B008
        gradient = jax.grad(lambda o: jnp.sum(te.dense(*o, None, LAST, collective_op_set=op_set) ** 2))
        operands = layer.operands["x"], layer.operands["kernel"]
        return jax.jit(lambda o: jax.jvp(gradient, (o,), (o,))[1])(operands)

    with jax.set_mesh(mesh_of(1, 2)), te.use_backend("fused"):
        jax.tree.map(lambda ours, plain: assert_close(ours, plain, 2e-2), product(op_set), product(NONE))


@each_op
def test_the_hook_with_a_float32_result(op_set):
    layer, hook = dense(op_set), te.collective_dot_general(op_set.forward)
    module = nn.Dense(
        layer.cotangent.shape[-1],
        dtype=jnp.bfloat16,
        dot_general=lambda *args, **named: hook(*args, **named, preferred_element_type=jnp.float32),
    )
    layer.apply = lambda x, **parameters: module.apply({"params": parameters}, x).astype(x.dtype)
    FUSED.verify(layer, 1, 2)


def test_partial_sums_can_cross_the_link_in_float32(monkeypatch):
    x, kernel = np.zeros((1, 24, 48), jnp.bfloat16), np.zeros((48, 64), jnp.bfloat16)
    x[..., [0, 1, 24]], kernel[[0, 1, 24]] = (256, 1, -256), 1  # The first rank's 257 is 256 in bfloat16.
    monkeypatch.setenv("NVTE_JAX_ALL_REDUCE_IN_FP32", "1")
    with jax.set_mesh(mesh_of(1, 2)), te.use_backend("fused"):
        assert (te.gemm(x, kernel, collective_op=RS.forward) == 1).all()


@pytest.mark.parametrize(
    ("op_set", "recipe"),
    [(AG, te.recipe.Float8CurrentScaling()), (RS, te.recipe.DelayedScaling(amax_history_len=3))],
    ids=["all_gather_current", "reduce_scatter_delayed"],
)
def test_fp8_results_and_state_are_those_of_one_device(op_set, recipe):
    def step(op_set):
        def both_passes(*operands):
            y, pull_back = jax.vjp(
                lambda x, w, fp8: te.dense(x, w, None, LAST, collective_op_set=op_set, quantizer_set=fp8), *operands
            )
            return y, pull_back(jnp.asarray(normal(3, y.shape, "bfloat16")))

        operands = normal(0, (1, 24, 160), "bfloat16", 3), normal(1, (160, 96), "bfloat16", 0.1)
        return jax.jit(both_passes)(*operands, te.QuantizerFactory.create_set(fp8_recipe=recipe))

    expected = step(NONE)
    with jax.set_mesh(mesh_of(1, 2)), te.use_backend("fused"):
        jax.tree.map(lambda ours, plain: assert_close(ours, plain, 1e-2), step(op_set), expected)


def test_the_check_fails_on_faulty_peers(monkeypatch):
    monkeypatch.setattr(
        "te_cgemm._src.ops.linear.backends.fused.backend.peers_for", lambda ctx: DroppedPartialSum(2, Interpreter())
    )
    monkeypatch.setattr(run, "arrange", lambda request, arrange=run.arrange: arrange(request, jax.devices()[:2]))
    sizes = {"batch_size": 1, "seq_len": 24, "hidden_in": 48, "hidden_out": 64}
    jax.clear_caches()
    (case,) = run.run_check(CheckRequest("reduce_scatter", backend=["fused"], **sizes))["cases"]
    jax.clear_caches()
    assert (case["ok"], case["errors"]["output"], case["peers"]) == (False, None, {"fused": "interpreted"})
