"""What `explain` makes of the parts of a model. tests/figures has the whole step."""

import jax
import jax.numpy as jnp
import pytest

import te_cgemm as te

pytestmark = pytest.mark.h100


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
