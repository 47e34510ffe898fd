"""A Llama-3-70B stack at TPSP 8, and the fused attention in it."""

import jax
import jax.numpy as jnp
import pytest

import te_cgemm as te
from te_cgemm._src.tools.built_in import explain_request
from te_cgemm._src.tools.request import SpeedRequest

pytestmark = pytest.mark.h100


def report(devices, layers):
    request = SpeedRequest(model="gpt", preset="llama3-70b", tensor_parallel_size=8, layers=layers)
    ours = explain_request(request, te.h100_devices(devices), True, te.Hardware())
    assert ours["speedup"] >= 1.10
    assert ours["memory"]["peak_bytes"] <= ours["plain"]["memory"]["peak_bytes"]
    assert not ours["unpriced"]
    return ours


def test_the_step_meets_its_target_on_one_host():
    assert not any(each["axes"] == ["fsdp"] for each in report(8, layers=10)["collectives"])


def test_the_step_meets_its_target_under_fsdp_with_two_layers_gathered_at_most():
    fsdp = [each for each in report(64, layers=80)["collectives"] if each["axes"] == ["fsdp"] and each["repeats"] > 1]
    exposed, whole = (sum(each[key] * each["repeats"] for each in fsdp) for key in ("exposed_seconds", "seconds"))
    assert exposed < 0.4 * whole
    (mlp_gather,) = [each for each in fsdp if each["phase"] == "forward" and not each["backend"]]
    (scatter,) = [each for each in fsdp if each["kind"] == "reduce-scatter"]
    assert all(each["exposed_seconds"] < 0.1 * each["seconds"] for each in (mlp_gather, scatter))
    # A trip of each loop gathers one layer: its own or the next. Nothing is gathered for the whole stack.
    layer_bytes = 2 * 8192 * (10240 + 8192 + 3 * 28672) // 8
    for phase in ("forward", "backward"):
        gathers = [each for each in fsdp if (each["kind"], each["phase"]) == ("all-gather", phase)]
        assert sum(each["bytes"] for each in gathers) == layer_bytes * 7 // 8
        assert all(each["repeats"] >= 77 for each in gathers)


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
