"""The backend "te" in one process, whose devices stand for ranks."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import te_on_cpu
import transformer_engine.jax as theirs
from jax.sharding import Mesh
from layers import (
    AG,
    DP,
    LAST,
    NONE,
    OP_SETS,
    RS,
    TP,
    assert_close,
    call_of,
    dense_layer,
    mesh_of,
    normal,
    signs_against,
)

import te_cgemm as te
from te_cgemm._src.core import winners
from te_cgemm._src.core.choice import everywhere
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.core.dispatch import dispatch
from te_cgemm._src.ops.linear.backends.te import job, limits, machine
from te_cgemm._src.tools import hlo
from te_cgemm.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling

pytestmark = pytest.mark.te

each_op = pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)
CURRENT, MXFP8 = Float8CurrentScaling(), MXFP8BlockScaling()


def step(op_set, x, kernel, recipe=None):
    def run(x, kernel, quantizers):
        y, pull_back = jax.vjp(
            lambda *a: te.dense(*a[:2], None, LAST, collective_op_set=op_set, quantizer_set=a[2]), x, kernel, quantizers
        )
        return y, pull_back(jnp.asarray(normal(3, y.shape, "bfloat16"), y.dtype))

    return jax.jit(run), (x, kernel, te.QuantizerFactory.create_set(fp8_recipe=recipe))


@each_op
@pytest.mark.parametrize("recipe", [CURRENT, DelayedScaling(amax_history_len=3), MXFP8], ids=lambda r: type(r).__name__)
def test_fp8_results_and_state_are_those_of_one_device(as_ranks, op_set, recipe):
    # The scale varies along the batch and the sequence, so that scales in the wrong order would show.
    x = normal(0, (4, 256, 256)) * np.geomspace(0.03, 30, 1024, dtype=np.float32).reshape(4, 256, 1)
    operands = x.astype(jnp.bfloat16), normal(1, (256, 512), "bfloat16", 0.1)
    function, arguments = step(NONE, *operands, recipe)
    expected = function(*arguments)
    with jax.set_mesh(as_ranks(mesh_of(2, 2))), te.use_backend("te"):
        function, arguments = step(op_set, *operands, recipe)
        jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-2), function(*arguments), expected)


@each_op
@pytest.mark.filterwarnings("ignore:CollectiveGEMM with Shardy")
def test_results_equal_those_of_tes_gemm_as_xla_partitions_it(as_ranks, op_set):
    mesh, layer = as_ranks(mesh_of(2, 4)), dense_layer(op_set, dtype="bfloat16")
    x, kernel, _ = layer.placed(mesh).values()
    op, layout = (
        te_on_cpu.gemm.CollectiveOp[op_set.forward.name],
        jax.P(DP, None, TP) if op_set is AG else jax.P(DP, TP),
    )
    resource = theirs.MeshResource(dp_resource=DP, tpsp_resource=TP)
    with jax.set_mesh(mesh), theirs.sharding.global_shard_guard(resource), pytest.MonkeyPatch.context() as patch:
        patch.setattr(theirs.sharding, "_get_mesh", lambda: mesh)  # On CPU, XLA may partition on another thread.
        expected = jax.jit(lambda x, k: te_on_cpu.gemm.gemm(x, k, collective_op=op), out_shardings=layout)(x, kernel)
    with jax.set_mesh(mesh), te.use_backend("te"):
        np.testing.assert_array_equal(te.gemm(x, kernel, collective_op=op_set.forward), expected)
    assert_close(expected, np.asarray(x, float) @ np.asarray(kernel, float), 2e-2)


def test_flax_layers_run_on_it(as_ranks):
    x, layer = normal(0, (4, 24, 40), "bfloat16"), te.flax.LayerNormMLP(72, collective_gemm=True)
    variables = nn.unbox(layer.clone(collective_gemm=False).init(jax.random.key(0), x))
    with jax.set_mesh(as_ranks(mesh_of(2, 2))), recording_decisions() as decisions:
        y = jax.jit(layer.apply)(variables, x)[0]
    assert [(each.forward, each.backward) for each in decisions] == [("te", "te")] * 2
    assert_close(y, layer.clone(collective_gemm=False).apply(variables, x)[0], 2e-2)


# The shapes of x and the kernel on a mesh of 2 x 2, the dtype, the recipe, and a part of our refusal.
CALLS = {
    "bfloat16": ((4, 6, 16), 48, "bfloat16", None, None),
    "a batch that dp does not divide on a device": ((6, 6, 32), 64, "bfloat16", None, None),
    "a sequence that tpsp does not divide": ((4, 65, 16), 48, "bfloat16", None, None),
    "float16": ((4, 6, 16), 48, "float16", None, "needs bfloat16, not float16"),
    "float32": ((4, 6, 16), 48, "float32", None, "needs bfloat16, not float32"),
    "fp8": ((4, 6, 32), 96, "bfloat16", CURRENT, None),
    "fp8 with 40 inputs": ((4, 6, 40), 96, "bfloat16", CURRENT, "multiples of 16"),
    "fp8 with 40 outputs": ((4, 6, 32), 40, "bfloat16", CURRENT, "multiples of 16"),
    "mxfp8": ((2, 256, 256), 512, "bfloat16", MXFP8, None),
    "mxfp8 with a short sequence": ((2, 128, 256), 512, "bfloat16", MXFP8, "multiples of 128"),
    "mxfp8 with 192 inputs": ((2, 256, 192), 512, "bfloat16", MXFP8, "multiples of 128"),
    "mxfp8 with 192 outputs": ((2, 256, 256), 192, "bfloat16", MXFP8, "multiples of 128"),
}


@each_op
@pytest.mark.parametrize("name", CALLS)
def test_we_refuse_a_call_exactly_if_te_does(as_ranks, monkeypatch, op_set, name):
    shape, features, dtype, recipe, refusal = CALLS[name]

    def lower(backend):
        with jax.set_mesh(as_ranks(mesh_of(2, 2))), te.use_backend(backend), recording_decisions() as decisions:
            function, arguments = step(op_set, jnp.zeros(shape, dtype), jnp.zeros((shape[2], features), dtype), recipe)
            function.lower(*arguments)
        return decisions[0]

    if refusal is None:
        assert lower("te").forward == lower("auto").forward == "te"
        return
    with pytest.raises(NotImplementedError, match=refusal):
        lower("te")
    assert (lower("auto").forward, refusal in lower("auto").reason) == ("pipeline", True)
    monkeypatch.setattr(limits, "refusals", lambda *_, **__: [])
    with pytest.raises((ValueError, AssertionError), match=r"Unsupported out_dtype|multiples? of (16|128)") as theirs:
        lower("te")
    assert "transformer_engine" in str(theirs.traceback[-1].path)


def refusal_on(mesh, hidden=48, tp=TP):
    layer = dense_layer(AG, contracted=(hidden,), dtype="bfloat16", batch=None, tp=tp)
    with jax.set_mesh(mesh), te.use_backend("te"), pytest.raises(NotImplementedError) as refusal:
        jax.eval_shape(layer.step, layer.operands)
    return str(refusal.value)


def test_what_te_would_get_wrong_without_a_word_is_refused_too(as_ranks):
    devices = np.array(jax.devices()[:4])
    assert "the ranks [0, 2]" in refusal_on(as_ranks(Mesh(devices.reshape(2, 2), (TP, DP))))
    assert "the ranks [3, 2]" in refusal_on(as_ranks(Mesh(devices[::-1].reshape(2, 2), (DP, TP))))
    assert "multiples of 8, not [12]" in refusal_on(as_ranks(mesh_of(2, 2)), hidden=12)
    assert "only 2 of the job's 4 ranks" in refusal_on(mesh_of(1, 2))
    job.known().hosts = ["a", "a", "b", "b"]
    assert "spans hosts" in refusal_on(mesh_of(1, 4))
    assert "TPSP size is 1" in refusal_on(mesh_of(4, 1))
    with te.autocast(mesh_resource=te.MeshResource(tpsp_resource=("a", "b"))):
        assert "one TPSP axis" in refusal_on(as_ranks(Mesh(devices.reshape(2, 2), ("a", "b"))), tp=("a", "b"))


def test_a_second_tpsp_size_takes_the_pipeline(as_ranks):
    layer = dense_layer(RS, dtype="bfloat16")
    assert "te_cgemm.te." in layer.verify(as_ranks(mesh_of(2, 2)), "auto").as_text()
    assert "already 2, not 4" in refusal_on(mesh_of(1, 4))
    assert "te_cgemm.pipeline." in layer.verify(mesh_of(1, 4), "auto").as_text()


def test_auto_leaves_float32_partial_sums_to_the_pipeline(as_ranks, monkeypatch):
    monkeypatch.setenv("NVTE_JAX_ALL_REDUCE_IN_FP32", "1")
    mesh, layer = as_ranks(mesh_of(2, 2)), dense_layer(RS, dtype="bfloat16")
    assert "te_cgemm.pipeline." in layer.verify(mesh, "auto").as_text()
    assert "te_cgemm.te." in layer.verify(mesh, "te").as_text()


def test_a_trace_that_jax_reuses_for_another_device_order_cannot_run(as_ranks):
    layer = dense_layer(AG, dtype="bfloat16")
    function, backwards = jax.jit(layer.step), te.make_mesh(2, 2, devices=jax.devices()[3::-1])
    with te.use_backend("te"):
        with jax.set_mesh(as_ranks(mesh_of(2, 2))):
            function(layer.operands)
        with jax.set_mesh(backwards), pytest.raises(NotImplementedError, match="consecutive ranks"):
            function(layer.operands)


def test_a_saved_winner_comes_before_te_and_is_dropped_if_te_cannot_run(as_ranks, monkeypatch, tmp_path):
    mesh, layer = as_ranks(mesh_of(2, 2)), dense_layer(AG, dtype="bfloat16")

    def decide():
        with recording_decisions() as decisions:
            layer.verify(mesh, "auto")
        return decisions[0]

    def save(name, backends):
        winners.save(tmp_path / name, [{"call": json.loads(decide().call.key), "backends": [backends]}])
        monkeypatch.setenv("TE_CGEMM_WINNERS", str(tmp_path / name))

    save("mixed", ["te", "ring-bulk"])
    assert (decide().forward, decide().backward) == ("te", "ring-bulk")
    job.known().problems.append("no NVLink")
    with pytest.warns(UserWarning, match="saved winner of a layer is not used"):
        assert (decide().forward, "not te, because no NVLink" in decide().reason) == ("pipeline", True)


@each_op
def test_compiled_for_h100s_it_calls_tes_cuda_kernel_in_both_passes(as_ranks, monkeypatch, op_set):
    mesh, layer = te.make_mesh(2, 4, devices=te.h100_devices(8)), dense_layer(op_set, dtype="bfloat16")
    types = {
        name: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, jax.P(*layer.specs[name])))
        for name, a in layer.operands.items()
    }
    with jax.set_mesh(as_ranks(mesh)), te.use_backend("te"):
        text = jax.jit(layer.step).lower(types).compile().as_text()
    assert len(re.findall('custom_call_target="te_gemm_v2_ffi"', text)) == 2
    assert meetings_before_each_call(text) == [1, 1]
    assert not signs_against("te", text, layer, mesh)
    assert signs_against("te", text.replace("te_gemm", "other"), layer, mesh)


def meetings_before_each_call(text):
    """For each loop of one trip that holds a kernel of TE's, the all-reduces in it that the kernel waits for."""
    module = hlo.parse(text.splitlines())

    def meetings(each, body):
        inner = [other for name in each.called for other in module.computations[name].values()]
        if "all-reduce" in (other.collective for other in (each, *inner)) and not each.opcode.endswith("-done"):
            return 1
        return sum(meetings(body[name], body) for name in each.operands)

    loops = [each for each in module.instructions() if '"known_trip_count":{"n":"1"}' in each.attributes]
    bodies = [module.computations[each.called[0]] for each in loops]
    return [meetings(each, body) for body in bodies for each in body.values() if each.target == "te_gemm_v2_ffi"]


def on_h100s(as_ranks, function, *shapes_and_specs):
    mesh = as_ranks(te.make_mesh(1, 4, devices=te.h100_devices(4)))
    types = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P(*spec)))
        for shape, spec in shapes_and_specs
    ]
    with jax.set_mesh(mesh), te.use_backend("te"):
        return jax.jit(function).lower(*types).compile()


@pytest.mark.parametrize("mapped", [False, True], ids=["side_by_side", "vmap"])
def test_like_gathers_that_nothing_orders_each_wait_for_all_peers(as_ranks, mapped):
    def both(x, kernel):
        def gather(x):
            return te.dense(x, kernel, None, LAST, collective_op_set=AG)

        return jax.vmap(gather)(x) if mapped else (gather(x[0]), gather(x[1]))

    compiled = on_h100s(as_ranks, both, ((2, 1, 512, 256), (None, None, TP)), ((256, 512), (None, TP)))
    assert meetings_before_each_call(compiled.as_text()) == [1] * (1 if mapped else 2)


def test_under_remat_a_further_layer_costs_little_more_than_its_input_and_gradients(as_ranks):
    def temporary_bytes(depth):
        def loss(x, *kernels):
            for up, down in zip(kernels[::2], kernels[1::2], strict=True):
                x = jax.checkpoint(block)(x, up, down)
            return jnp.square(x).sum()

        def block(x, up, down):
            wide = te.dense(x, up, None, LAST, collective_op_set=AG)
            return x + te.dense(jax.nn.relu(wide), down, None, LAST, collective_op_set=RS)

        kernels = [((1024, 4096), (None, TP)), ((4096, 1024), (TP,))] * depth
        step = jax.grad(loss, range(1 + 2 * depth))
        return on_h100s(as_ranks, step, ((1, 32768, 1024), (None, TP)), *kernels).memory_analysis().temp_size_in_bytes

    one_input = 32768 // 4 * 1024 * 2
    assert (temporary_bytes(6) - temporary_bytes(2)) / 4 <= 1.5 * one_input


def refusal_of(tokens, hidden):
    """Or nothing, for one all-gather GEMM under the mesh that is set."""
    x, kernel = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((1, tokens, hidden), (hidden, 64)))
    try:
        with te.use_backend("te"):
            jax.eval_shape(lambda x, kernel: te.dense(x, kernel, None, LAST, collective_op_set=AG), x, kernel)
    except NotImplementedError as refusal:
        return str(refusal)
    return ""


def test_sizes_that_userbuffers_would_get_wrong_are_refused(as_ranks):
    with jax.set_mesh(as_ranks(mesh_of(1, 8))):
        assert "use at most 69904" in refusal_of(69912, 8192)
        assert "3 tokens times 8 features to be a multiple of 32" in refusal_of(24, 8)
        assert [refusal_of(tokens, 8192) for tokens in (69904, *range(8, 8 * 15, 8))] == [""] * 15
        assert "30 buffers are taken" in refusal_of(800, 8192)
        assert refusal_of(8, 8192) == ""


@pytest.mark.parametrize(
    ("seats", "refusal"),
    [
        ([(0, 2, 9.0), (1, 2, 9.0)], ""),
        ([(0, 1, 9.0), (0, 1, 9.0)], ""),
        ([(1, 2, 9.0), (0, 2, 9.0)], "give them out in order"),
        ([(0, 1, 8.0), (0, 1, 8.0)], "must see its peers' GPUs"),
    ],
)
def test_gpus_that_te_would_mistake_are_refused(as_ranks, seats, refusal):
    with jax.set_mesh(as_ranks(mesh_of(1, 2))):
        job.known().seats = [job.RankGpu(*seat) for seat in seats]
        assert refusal in (found := refusal_of(64, 64))
        assert bool(found) == bool(refusal)


def test_auto_takes_it_only_as_a_saved_winner_or_after_the_bootstrap(as_ranks, monkeypatch, tmp_path):
    mesh, layer = as_ranks(mesh_of(2, 2)), dense_layer(AG, dtype="bfloat16")
    job.known().options.clear()

    def decide():
        with jax.set_mesh(mesh), recording_decisions() as decisions:
            jax.eval_shape(lambda operands: layer.apply(**operands), layer.operands)
        return decisions[0]

    assert decide().forward == "pipeline"
    winners.save(tmp_path / "winners", [{"call": json.loads(decide().call.key), "backends": [["te", "te"]]}])
    with monkeypatch.context() as patch:
        patch.setenv("TE_CGEMM_WINNERS", str(tmp_path / "winners"))
        assert decide().forward == "te"
    te.collective_gemm_bootstrap()
    assert decide().forward == "te"


def test_a_release_that_cannot_be_started_is_refused(monkeypatch):
    monkeypatch.setattr("transformer_engine.__version__", "2.16.0+abc")
    assert "2.16.0+abc cannot be started" in machine.breakage.__wrapped__()


def test_choosing_it_leaves_the_job_as_it_was_and_running_it_fixes_the_tpsp_size(as_ranks):
    mesh = as_ranks(mesh_of(2, 2))
    with jax.set_mesh(mesh):
        chosen = dispatch(call_of(dense_layer(AG, dtype="bfloat16"), mesh))
    assert (chosen, job.known()) == (everywhere("te", 1), job.Job([], ["host"] * 4, options={"use_ce": True}))
    dense_layer(AG, dtype="bfloat16").verify(mesh, "auto")
    assert job.known().tpsp == 2
