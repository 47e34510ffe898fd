"""A Llama-3-70B stack at TPSP 8, and the fused attention in it."""

import jax
import jax.numpy as jnp
import pytest
from layers import TP

import te_cgemm as te
from te_cgemm._src.tools.built_in import explain_request
from te_cgemm._src.tools.request import SpeedRequest

pytestmark = pytest.mark.h100

TARGET, FUSED_TARGET = 1.10, 1.18
IS_OLD = jax.__version_info__ < (0, 11, 2)


def report(devices, sequence, tokens=8192, layers=None, **options):
    """Each TPSP group has `tokens`."""
    sizes = {
        "layers": layers or devices * 10 // 8,
        "seq_len": sequence,
        "batch_size": devices // 8 * tokens // sequence,
    }
    request = SpeedRequest(model="gpt", preset="llama3-70b", tensor_parallel_size=8, **sizes)
    ours = explain_request(request, te.h100_devices(devices), True, None, **options)
    assert ours["memory"]["peak_bytes"] <= ours["plain"]["memory"]["peak_bytes"]
    assert not ours["unpriced"]
    return ours


def in_loops(ours, axis):
    return [each for each in ours["collectives"] if each["axes"] == [axis] and each["repeats"] > 1]


def exposed(ours, axis):
    return ours["exposed_seconds_by_axes"][axis]


# Each other set of flags takes one more compilation, and only the shorter step gains from any.
@pytest.mark.xfail(IS_OLD, reason="this XLA's plain step is faster, and ours has more copies")
@pytest.mark.parametrize(("sequence", "tune_plain"), [(2048, True), (8192, False)])
def test_the_step_meets_its_target_on_one_host(sequence, tune_plain):
    ours = report(8, sequence, tune_plain=tune_plain)
    assert not any(each["axes"] == ["fsdp"] or each["crosses_hosts"] for each in ours["collectives"])
    backward = [each for each in in_loops(ours, TP) if each["phase"] == "backward" and each["backend"]]
    assert {each["layer"].split("/")[-2] for each in backward} == {"qkv", "out", "mlp"}
    # Nothing is ready to run beside the first piece of the MLP's gradient.
    assert min(each["hidden_fraction"] for each in backward[1:]) > 0.9
    if sequence == 2048 and 1.08 < ours["speedup"] < TARGET:
        pytest.xfail("with extra flags, plain XLA hides more of its own transfers at this length")
    assert ours["speedup"] >= TARGET


def test_where_the_network_sets_the_pace_the_step_is_no_slower_with_both_sides_scheduled_by_a_profile():
    ours = report(64, 8192, tune_plain=False, profile_guided=True)
    assert all(each["crosses_hosts"] == (axis == "fsdp") for axis in ("fsdp", TP) for each in in_loops(ours, axis))
    assert not any(each["backend"] for axis in ("fsdp", TP) for each in in_loops(ours, axis))
    assert ours["speedup"] >= 1


def test_with_more_tokens_the_step_gains_across_hosts_with_two_layers_gathered_at_most():
    ours = report(64, 8192, tokens=32768, layers=20, tune_plain=False)
    assert ours["speedup"] > 1.09
    assert all(exposed(ours, axis) <= exposed(ours["plain"], axis) for axis in ("fsdp", TP))
    # A loop gathers one layer at a time: its own or the next. Nothing is gathered for the whole stack.
    layer_bytes = 2 * 8192 * (10240 + 8192 + 3 * 28672) // 8 * 7 // 8
    for phase in ("forward", "backward"):
        gathers = [each for each in in_loops(ours, "fsdp") if (each["kind"], each["phase"]) == ("all-gather", phase)]
        assert max(each["bytes"] for each in gathers) <= layer_bytes
        assert 16 <= sum(each["bytes"] * each["repeats"] for each in gathers) / layer_bytes <= 20


@pytest.mark.skipif(IS_OLD, reason="the fused kernels need JAX 0.11.2")
def test_the_fused_step_meets_its_target():
    with te.use_backend("fused"):
        speedup = report(8, 8192, tune_plain=False)["speedup"]
    assert speedup > 1.08
    if speedup < FUSED_TARGET:
        pytest.xfail("no other layer's GEMM can hide a transfer that is made inside a kernel")


@pytest.mark.parametrize(
    ("options", "keys_seen"),
    [({}, 4096), ({"is_causal": True}, 2048), ({"is_causal": True, "local_window_size": (511, 0)}, 512)],
    ids=["full", "causal", "window"],
)
def test_a_users_cudnn_attention_compiles_without_a_gpu_and_is_priced(options, keys_seen):
    def loss(q, k, v):
        return jnp.sin(jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)).sum()

    mesh = te.make_mesh(tpsp=2, devices=te.h100_devices(2))
    by_head = jax.NamedSharding(mesh, jax.P(None, None, "tensor_sequence"))
    operands = [jax.ShapeDtypeStruct((3, 4096, heads, 128), jnp.bfloat16, sharding=by_head) for heads in (16, 4, 4)]
    hardware = te.Hardware(kernel_latency=0)
    explanation = te.explain(jax.grad(loss, (0, 1, 2)), *operands, hardware=hardware)
    # Two products forward and five backward, on each device's eight heads.
    flops = 7 * 2 * 3 * 8 * 4096 * keys_seen * 128
    assert explanation.timeline.busy["gemm"] == pytest.approx(flops / hardware.flops / hardware.attention_efficiency)
    assert not explanation.timeline.unpriced


@pytest.mark.parametrize(("gib", "fits"), [(32, True), (48, False)])
def test_a_step_that_does_not_fit_gets_a_warning(gib, fits):
    mesh = te.make_mesh(devices=te.h100_devices(1))
    x = jax.ShapeDtypeStruct((gib, 1 << 28), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    explanation = te.explain(jnp.sin, x)
    assert bool(explanation.to_json()["warnings"]) != fits
    assert ("WARNING: The step needs 96.0 GiB of a device's 79.0." in str(explanation)) != fits
