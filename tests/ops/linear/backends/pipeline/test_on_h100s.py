import jax
import jax.numpy as jnp
import pytest
from layers import AG, DP, RS, TP
from modelled import explained, tpsp_transfers

import te_cgemm as te
from te_cgemm._src.ops.linear.backends.pipeline import backend as pipeline

pytestmark = pytest.mark.h100


def test_only_an_mlps_first_gather_and_last_scatter_are_exposed():
    with te.use_backend("pipeline"):
        first, *between, last = tpsp_transfers(explained("layernorm_mlp", "llama3-70b", 1, 8, False))
    assert [(each.kind, each.is_meant_to_hide) for each in (first, last)] == [
        ("all-gather", False),
        ("reduce-scatter", False),
    ]
    # The second GEMM of the last piece is too short for the scatter before, so the first must have waited for it.
    assert [(each.is_meant_to_hide, each.hidden_fraction) for each in between] == [(True, 1)] * 6
    assert first.bytes == last.bytes == 7 * 128 * 8192 * 2


def test_without_its_fences_the_pipeline_is_found_out(monkeypatch):
    monkeypatch.setattr(pipeline, "fence", lambda values: values)
    jax.clear_caches()
    with te.use_backend("pipeline"), pytest.raises(AssertionError, match="No GEMM runs beside"):
        explained("layernorm_mlp", "llama3-70b", 1, 8, False).assert_overlapped()
    jax.clear_caches()


@pytest.mark.parametrize(("backward", "least"), [(False, 1.1), (True, 1.05)], ids=["forward", "both"])
@pytest.mark.parametrize("shares", [False, True], ids=["apart", "share_gather"])
def test_a_hooked_llama_mlp_gains_too(shares, backward, least):
    gather, scatter = (te.collective_dot_general(op_set.forward) for op_set in (AG, RS))
    dims, mesh = (((2,), (0,)), ((), ())), te.make_mesh(1, 8, devices=te.h100_devices(8))

    def mlp(x, gate, up, down):
        layers = [lambda x, kernel=kernel: gather(x, kernel, dims) for kernel in (gate, up)]
        gate, up = te.share_gather(x, *layers) if shares else [layer(x) for layer in layers]
        inner = jax.lax.with_sharding_constraint(jax.nn.silu(gate) * up, jax.P(DP, None, TP))
        return jax.lax.with_sharding_constraint(scatter(inner, down, dims), jax.P(DP, TP))

    def both(*operands):
        y, pull_back = jax.vjp(mlp, *operands)
        return pull_back(jnp.tanh(y))

    def typed(shape, *spec):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    operands = typed((1, 8192, 8192), DP, TP), *[typed((8192, 28672), None, TP)] * 2, typed((28672, 8192), TP)
    step = jax.jit(both, out_shardings=tuple(each.sharding for each in operands)) if backward else mlp
    ours = te.explain(step, *operands, compiler_options=te.compiler_options())
    sizes = [each.memory["temporary_bytes"] >> 20 for each in (ours, ours.plain)]
    print(f"{ours.speedup:.3f} times as fast, in {sizes[0]} MiB for {sizes[1]}")
    assert ours.speedup >= least
