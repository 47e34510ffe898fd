import dataclasses
import itertools
import os

import jax
import jax.numpy as jnp
import pytest
from layers import AG, RS
from modelled import CUBLAS, LAYERS, explained, tpsp_transfers

import te_cgemm as te
from te_cgemm._src.core.workload.shapes import PRESETS, Shapes
from te_cgemm._src.ops.linear.workload import LinearWorkload

pytestmark = pytest.mark.h100

# Each has the batch of one TPSP group.
MODELS = {
    "gpt2": dataclasses.replace(PRESETS["gpt2"], batch=8, sequence=1024),
    "qwen2-72b": Shapes(8192, 29568, 1, 4096, heads=64, kv_heads=8, gated=True),
    "qwen3-32b": Shapes(5120, 25600, 1, 8192, heads=64, kv_heads=8, gated=True, given_head_size=128),
    "gemma3-27b": Shapes(5376, 21504, 1, 8192, heads=32, kv_heads=16, gated=True, given_head_size=128),
    **{name: PRESETS[name] for name in ("llama3-8b", "llama3-70b", "gpt3-175b")},
}
MESHES = [(devices // tpsp, tpsp) for devices in (8, 64) for tpsp in (1, 2, 4, 8, 16, 32, 64) if tpsp <= devices]


@pytest.mark.every_jax
@pytest.mark.parametrize("name", ["dense_all_gather", "llama3_70b_mlp"])
def test_auto_meets_its_targets_with_cublas_on_any_jax(name):
    """tests/figures has the published figures, which are those of one version."""
    *layer, _, target = LAYERS[name]
    assert explained(*layer, True, options=CUBLAS).speedup >= target


def sweep():
    """Every layer of every model on every mesh, or unless TE_CGEMM_WHOLE_SWEEP is set, each of them in turn."""
    factors = MODELS, MESHES, ("mlp", "qkv", "out")
    if os.environ.get("TE_CGEMM_WHOLE_SWEEP"):
        return list(itertools.product(*factors))
    return list(itertools.islice(zip(*map(itertools.cycle, factors), strict=True), 2 * len(MODELS)))


@pytest.mark.parametrize(("model", "mesh", "layer"), sweep(), ids=str)
@pytest.mark.sample(len(sweep()) if os.environ.get("TE_CGEMM_WHOLE_SWEEP") else 8)
def test_auto_is_never_slower_than_plain_xla(model, mesh, layer):
    s = MODELS[model]
    kind, features = {
        "mlp": ("layernorm_mlp", s.ffn),
        "qkv": ("dense-all_gather", (s.heads + 2 * s.kv_heads) * s.head_size),
        "out": ("dense-reduce_scatter", s.hidden),
    }[layer]
    shapes = dataclasses.replace(s, ffn=features, batch=s.batch * mesh[0])
    forward, both = (explained(kind, shapes, *mesh, backward).speedup for backward in (False, True))
    assert both > 1 - 1e-9
    assert forward > 1 - 1e-9


def test_a_sum_between_hosts_is_not_fenced_with_one_gemm():
    """That would gain in a layer that stands alone, and lose in a stack, where XLA hides it behind the next layer."""
    shapes = dataclasses.replace(PRESETS["llama3-70b"], batch=2)
    assert "xla-early" not in {each["backward"] for each in explained("layernorm_mlp", shapes, 2, 8, True).decisions}


def test_an_mlp_that_is_left_to_xla_does_not_gather_its_weights():
    shapes = dataclasses.replace(PRESETS["llama3-8b"], batch=2, sequence=1024)
    mesh = te.make_mesh(2, 4, devices=te.h100_devices(8))
    types = LinearWorkload("layernorm_mlp", shapes, "bfloat16", mesh).operand_types

    def loss(o):
        weights, sets = [o["kernel_1"], o["kernel_2"]], (AG, RS)
        options = {"activation_type": ("silu", "linear"), "collective_op_sets": sets}
        return jnp.tanh(te.layernorm_mlp(o["x"], o["gamma"], None, weights, [None] * 2, "rmsnorm", **options)).sum()

    shardings = {name: each.sharding for name, each in types.items()}
    ours = te.explain(jax.jit(jax.grad(loss), out_shardings=shardings), types, tune_plain=False)
    assert not tpsp_transfers(ours)
    assert {each.bytes for each in ours.collectives if each.kind != "all-reduce"} == {3 * 256 * 4096 * 2}


def test_the_baseline_is_the_fastest_plain_step():
    usual, tuned = (explained("layernorm_mlp", "gpt2", 1, 8, True, tune_plain=each) for each in (False, True))
    assert (tuned.seconds, usual.plain.added_options) == (usual.seconds, {})
    assert tuned.plain.seconds < usual.plain.seconds
    assert "The plain step was fastest with --xla_gpu" in str(tuned)


def test_the_copy_engines_give_the_ring_its_sms_back():
    options = (None, te.compiler_options(copy_engines=True))
    with te.use_backend("ring"):
        usual, copied = (explained("layernorm_mlp", "llama3-70b", 1, 8, False, options=each) for each in options)
    assert copied.timeline.contention_seconds == 0 < usual.timeline.contention_seconds
    assert copied.seconds < usual.seconds


def test_auto_says_why_it_leaves_a_small_layer_to_xla():
    (decision,) = explained("dense-all_gather", "tiny", 1, 8, False).decisions
    assert (decision["forward"], "would gain nothing" in decision["reason"]) == ("xla", True)


@pytest.mark.parametrize(("devices", "published"), [(2, 147e-6), (4, 290e-6), (8, 565e-6)])
def test_the_model_gives_published_times_that_it_was_not_fitted_to(devices, published):
    """They are from JAX's guide to collective matmuls, and have no overlap."""
    shapes = PRESETS["te"].overridden(batch=1, sequence=1024 * devices, hidden=4096, ffn=4096 * devices)
    assert explained("dense-all_gather", shapes, 1, devices, False, False, dtype="float16").seconds == pytest.approx(
        published, rel=0.1
    )
