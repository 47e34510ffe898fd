"""Llama-3's output projection and loss, compiled for H100s."""

import jax
import jax.numpy as jnp
import pytest
from layers import DP, TP

import te_cgemm as te

pytestmark = pytest.mark.h100


def explained(tpsp, hidden, reduction):
    mesh = te.make_mesh(tpsp=tpsp, devices=te.h100_devices(tpsp))
    types = [
        ((1, 8192, hidden), "bfloat16", (DP, TP)),
        ((hidden, 128256), "bfloat16", (None, TP)),
        ((1, 8192), "int32", (DP,)),
    ]
    operands = [jax.ShapeDtypeStruct(s, jnp.dtype(d), sharding=jax.NamedSharding(mesh, jax.P(*p))) for s, d, p in types]
    step = jax.value_and_grad(lambda *args: te.linear_cross_entropy(*args, reduction=reduction).mean(), (0, 1))
    ours = te.explain(jax.jit(step, out_shardings=(None, (operands[0].sharding, operands[1].sharding))), *operands)
    sizes = [each.memory["temporary_bytes"] for each in (ours, ours.plain)]
    print(f"{reduction} at TP {tpsp}: {ours.speedup:.2f} times as fast, in {sizes[0] >> 20} MiB for {sizes[1] >> 20}")
    return ours, sizes[0] / sizes[1]


@pytest.mark.parametrize(("tpsp", "hidden"), [(8, 8192), (1, 4096)])
def test_a_mean_takes_three_gemms_and_less_memory(tpsp, hidden):
    ours, memory = explained(tpsp, hidden, "mean")
    assert ours.flops == ours.plain.flops == 6 * 8192 * hidden * 128256 // tpsp
    assert memory < (1 / 3 if tpsp == 1 else 1 / 2)
    large = [each for each in ours.collectives if each.bytes > 1 << 20]
    assert [each.hidden_fraction for each in large[1:]] == [1] * (7 if tpsp > 1 else 0)


def test_each_tokens_loss_takes_a_fourth_gemm_and_keeps_no_logits():
    ours, memory = explained(8, 8192, "none")
    assert (3 * ours.flops, memory < 1) == (4 * ours.plain.flops, True)
