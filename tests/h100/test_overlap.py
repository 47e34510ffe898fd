import json
import xml.etree.ElementTree as ElementTree

import jax
import jax.numpy as jnp
import pytest
from jobs import CLI, ROOT
from layers import AG, DP, LAST, TP, dense_layer, mesh_of
from manual import script_of

import te_cgemm as te
from te_cgemm.backends import ring
from te_cgemm.benchmarks.workloads import LayerWorkload
from te_cgemm.models.shapes import PRESETS

CUBLAS = {"xla_gpu_enable_triton_gemm": False}
# The layer, its preset, DP and TPSP, and the least speed-ups of the forward pass and of both passes.
LAYERS = {
    "dense_all_gather": ("all_gather", "te", 2, 4, 1.45, 1.15),
    "dense_reduce_scatter": ("reduce_scatter", "te", 2, 4, 1.28, 1.30),
    "llama3_70b_mlp": ("mlp", "llama3-70b", 1, 8, 1.28, 1.16),
    "gpt3_175b_mlp": ("mlp", "gpt3-175b", 1, 8, 1.38, 1.16),
}


def explained(kind, shapes, dp, tpsp, backward, collective=True, options=CUBLAS, dtype="bfloat16"):
    mesh = te.make_mesh(dp, tpsp, devices=te.h100_devices(dp * tpsp))
    workload = LayerWorkload(kind, PRESETS.get(shapes, shapes), dtype, mesh, backward)
    return te.explain(workload.step(collective), workload.operands, compiler_options=options)


def tpsp_transfers(explanation):
    return [each for each in explanation.collectives if each.backend and each.kind != "all-reduce"]


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("name", LAYERS)
def test_auto_hides_every_transfer_and_meets_its_targets(name, backward):
    *layer, forward_target, both_target = LAYERS[name]
    ours, plain = explained(*layer, backward), explained(*layer, backward, collective=False)
    assert all(each.hidden_behind for each in tpsp_transfers(ours))
    assert plain.seconds / ours.seconds >= (both_target if backward else forward_target)
    assert ours.memory["temporary_bytes"] <= plain.memory["temporary_bytes"]
    assert not ours.timeline.unpriced


@pytest.mark.parametrize("options", [CUBLAS, None], ids=["cublas", "no_flags"])
@pytest.mark.parametrize(("name", "rings"), list(zip(LAYERS, (3, 2, 5, 5), strict=True)))
def test_the_ring_hides_every_transfer(name, rings, options):
    kind, preset, dp, tpsp, *_ = LAYERS[name]
    with te.use_backend("ring"):
        explanation = explained(kind, preset, dp, tpsp, True, options=options)
    explanation.assert_overlapped()
    assert [each.kind for each in tpsp_transfers(explanation)] == ["collective-permute"] * rings * (tpsp - 1)


def test_without_its_fences_the_ring_is_found_out(monkeypatch):
    monkeypatch.setattr(ring, "fence", lambda values: values)
    jax.clear_caches()
    with te.use_backend("ring"), pytest.raises(AssertionError, match="No GEMM runs beside"):
        explained("all_gather", "te", 2, 4, True).assert_overlapped()
    jax.clear_caches()


@pytest.mark.parametrize("tpsp", [2, 4, 8])
@pytest.mark.parametrize(
    ("kind", "preset"), [("mlp", "gpt2"), ("mlp", "llama3-8b"), ("all_gather", "gpt2"), ("reduce_scatter", "llama3-8b")]
)
def test_auto_is_never_slower_than_plain_xla(kind, preset, tpsp):
    for backward in (False, True):
        assert (
            explained(kind, preset, 1, tpsp, backward).seconds
            <= explained(kind, preset, 1, tpsp, backward, False).seconds
        )


def test_auto_says_why_it_leaves_a_small_layer_to_xla():
    (decision,) = explained("all_gather", "tiny", 1, 8, False).decisions
    assert (decision["forward"], "would gain nothing" in decision["reason"]) == ("xla", True)


@pytest.mark.parametrize(("devices", "published"), [(2, 147e-6), (4, 290e-6), (8, 565e-6)])
def test_the_model_is_within_a_tenth_of_published_times(devices, published):
    shapes = PRESETS["te"].overridden(batch=1, sequence=1024 * devices, hidden=4096, ffn=4096 * devices)
    assert explained("all_gather", shapes, 1, devices, False, False, dtype="float16").seconds == pytest.approx(
        published, rel=0.1
    )


@pytest.mark.parametrize(
    "recipe", [te.recipe.Float8CurrentScaling(), te.recipe.DelayedScaling()], ids=["current", "delayed"]
)
def test_fp8_halves_the_gathers_and_the_gemms_and_keeps_the_overlap(recipe):
    def gathered(explanation):
        return sum(
            each.bytes for each in tpsp_transfers(explanation) if each.phase == "forward" and "all_gather" in each.layer
        )

    with te.use_backend("ring"):
        wide = explained("mlp", "llama3-70b", 1, 8, True)
        with te.autocast(True, recipe):
            narrow = explained("mlp", "llama3-70b", 1, 8, True)
    narrow.assert_overlapped()
    assert 2 * gathered(narrow) == gathered(wide) > 0
    # An FP8 GEMM is priced at twice the rate, and the kernel gradients' float32 accumulators are as large as before.
    assert narrow.timeline.busy["gemm"] < 0.65 * wide.timeline.busy["gemm"]


def test_mxfp8_on_an_h100_raises():
    with (
        te.autocast(True, te.recipe.MXFP8BlockScaling()),
        pytest.raises(NotImplementedError, match="compute capability 10"),
    ):
        explained("all_gather", "te", 1, 2, False)


def test_a_users_step_on_cpu_arrays_shows_loops_remat_and_stray_resharding():
    def step(x, kernel):
        @jax.checkpoint
        def layer(x, _):
            with jax.named_scope("block"):
                y = jnp.sin(te.dense(x, kernel, None, LAST, collective_op_set=AG))
            return jax.lax.with_sharding_constraint(y, jax.P(DP, TP)), None

        return jax.lax.scan(layer, x, length=5)[0].sum()

    mesh = mesh_of(2, 4)
    operands = dense_layer(AG, contracted=(64,), features=(64,)).placed(mesh)
    with jax.set_mesh(mesh), te.use_backend("ring"):
        explanation = te.explain(jax.value_and_grad(step, (0, 1)), operands["x"], operands["kernel"], target="h100")
    ours = tpsp_transfers(explanation)
    assert {(each.layer, each.repeats, *each.axes) for each in ours} == {("block/all_gather", 5, TP)}
    assert {each.phase for each in ours} == {"forward", "recompute", "backward"}
    assert "REPEATED BY REMAT" in str(explanation)
    assert "RESHARDING OUTSIDE" in str(explanation)
    with pytest.raises(AssertionError, match="exposed"):
        explanation.assert_overlapped(max_exposed=0.01)


def test_a_step_that_computes_while_it_is_traced_can_be_moved_to_h100s():
    def step(x, kernel):
        with jax.ensure_compile_time_eval():
            table = jnp.sin(jnp.arange(48.0))
        return te.dense(x * table, kernel, None, LAST, collective_op_set=AG)

    operands = dense_layer(AG).placed(mesh_of(1, 2))
    assert te.explain(step, operands["x"], operands["kernel"], target="h100").collectives


def test_the_command_writes_its_files_and_applies_its_gate(jobs):
    command = [*CLI, "explain", "--target", "h100", "--preset", "llama3-70b", "--json", "--max-exposed", 0.05]
    passed = jobs.run(*command, "--timeline", "t.svg", "--trace", "t.json")
    assert (passed.status, json.loads(passed.stdout)["modelled"]) == (0, True), passed.text
    assert jobs.run(*command, "--link-gbps", 50).status == 1
    titles = [each.text for each in ElementTree.parse(jobs.folder / "t.svg").iter() if "modelled" in (each.text or "")]
    assert [title.split(":")[0] for title in titles] == ["te_cgemm", "plain XLA"]
    assert {
        (each["pid"], each["tid"])
        for each in json.loads((jobs.folder / "t.json").read_text())["traceEvents"]
        if each["ph"] == "X"
    } == {(1, 1), (1, 2), (2, 1), (2, 2)}


def test_the_manuals_example(capsys):
    exec(script_of(ROOT / "docs/explain-and-bench.md"), {})
    assert "collective-permute" in capsys.readouterr().out
