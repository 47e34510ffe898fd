"""FP8 on every backend and mesh against FP8 on one device. tests/backends/te compares that with Transformer Engine."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers import AG, DP, LAST, NONE, OP_SETS, RS, TP, assert_close, mesh_of, normal

import te_cgemm as te
from te_cgemm.recipe import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling

RECIPES = {
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(1, amax_history_len=3),
    "mxfp8": MXFP8BlockScaling(),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
# The scale varies along the sequence, so that a scale taken from one shard would show.
X = normal(0, (2, 128, 128)) * np.geomspace(0.01, 30, 128, dtype=np.float32)[:, None]
KERNEL, COTANGENT = normal(1, (128, 256), scale=0.1), normal(2, (2, 128, 256)) * X[:, ::-1, :1]


def dense_step(op_set, recipe, x=X):
    def step(x, kernel, quantizers):
        y, pull_back = jax.vjp(
            lambda *a: te.dense(*a[:2], None, LAST, collective_op_set=op_set, quantizer_set=a[2]), x, kernel, quantizers
        )
        return y, pull_back(COTANGENT + jnp.zeros_like(y))

    return jax.jit(step)(x, KERNEL, te.QuantizerFactory.create_set(fp8_recipe=recipe))


@functools.cache
def on_one_device(recipe):
    return dense_step(NONE, recipe)


@each_recipe
@pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)
@pytest.mark.parametrize(
    ("backend", "mesh"),
    [
        ("pipeline", {"dp": 1, "tpsp": 2, "fsdp": 2}),
        ("ring", {"dp": 2, "tpsp": 4}),
        pytest.param("ring-bulk", {"dp": 1, "tpsp": 2, "fsdp": 2}, marks=pytest.mark.sweep),
        ("xla", {"dp": 2, "tpsp": 2, "explicit": True}),
        pytest.param("xla-early", {"dp": 2, "tpsp": 2, "fsdp": 2}, marks=pytest.mark.sweep),
    ],
    ids=["pipeline", "ring", "ring-bulk", "xla", "xla-early"],
)
def test_results_and_state_do_not_depend_on_the_mesh(recipe, op_set, backend, mesh):
    expected = on_one_device(recipe)
    with jax.set_mesh(mesh_of(**mesh)), te.use_backend(backend):
        actual = dense_step(op_set, recipe)
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-5), actual, expected)
    assert 0.01 < np.abs(expected[0] - X @ KERNEL).max() / np.abs(expected[0]).max() < 0.1


@each_recipe
@pytest.mark.parametrize("tokens", [128, 3], ids=["even", "padded"])
@pytest.mark.sweep
def test_mlp_layer(recipe, tokens):
    def step(collective):
        layer = te.flax.LayerNormMLP(
            128, use_bias=True, bias_init=nn.initializers.normal(9), collective_gemm=collective
        )
        variables = nn.unbox(jax.jit(layer.init)(jax.random.key(0), X[:, :tokens]))
        return jax.jit(jax.value_and_grad(lambda v: jnp.sum(layer.apply(v, X[:, :tokens])[0] * X[:, -tokens:])))(
            variables
        )[1]

    with te.autocast(True, recipe):
        if tokens == 3 and recipe is RECIPES["mxfp8"]:
            with pytest.raises(ValueError, match=r"multiples of 32.*\(3, 128, 128\)"):
                step(False)
            return
        expected = step(False)
        with jax.set_mesh(mesh_of(2, 2)):
            actual = step(True)
    assert ("fp8_metas" in actual) == (recipe is RECIPES["delayed"])
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.linalg.norm(ours - theirs) <= 2e-3 * np.linalg.norm(theirs)  # A few entries round the other way.


@each_recipe
@pytest.mark.parametrize("op_set", [NONE, AG, RS], ids=["none", *OP_SETS])
@pytest.mark.sweep
def test_zeros_stay_zero_and_nan_stays_nan(recipe, op_set):
    with jax.set_mesh(mesh_of(1, 2)):
        assert not np.any(dense_step(op_set, recipe, np.zeros_like(X))[0])
        y, (_, d_kernel, _) = dense_step(
            op_set, recipe, np.where(np.indices(X.shape).sum(0) == 0, np.nan, X).astype(X.dtype)
        )
    assert np.isnan(y[0, 0]).all()
    assert np.isnan(d_kernel[0]).all()
    assert np.isfinite(y[1]).all()


@pytest.mark.parametrize("backend", ["pipeline", "ring"])
def test_the_link_carries_fp8_in_the_formats_of_the_recipe(backend):
    def sent(op_set, fp8_format):
        with jax.set_mesh(mesh_of(1, 2)), te.use_backend(backend):
            jaxpr = str(jax.make_jaxpr(lambda: dense_step(op_set, Float8CurrentScaling(fp8_format=fp8_format)))())
        return set(re.findall(r":(\w+)\[[^=]*= (?:ppermute|all_gather|reduce_scatter)\[", jaxpr))

    assert sent(AG, Format.HYBRID) == {"f8_e4m3fn", "f32"}
    assert sent(RS, Format.HYBRID) == {"f8_e5m2", "f32"}
    assert sent(RS, Format.E4M3) == {"f8_e4m3fn", "f32"}


def test_nnx_state_is_returned_as_its_gradient():
    with te.fp8_autocast(True, RECIPES["delayed"]), jax.set_mesh(mesh_of(1, 2)):
        layer = te.nnx.DenseGeneral(128, 64, collective_op=AG.forward, rngs=nnx.Rngs(0))
        state = nnx.grad(lambda layer: layer(X).sum(), argnums=nnx.DiffState(0, te.nnx.Fp8Meta))(layer)
    assert state["x_scale"][...] == pytest.approx(448 / np.abs(X).max() / 2)
    np.testing.assert_array_equal(state["grad_amax_history"][...], [0, 0, 1])


def test_what_cannot_run_raises():
    class NVFP4BlockScaling:
        pass

    with (
        pytest.raises(NotImplementedError, match="NVFP4BlockScaling is not supported"),
        te.autocast(True, NVFP4BlockScaling()),
    ):
        pass
    with jax.set_mesh(mesh_of(1, 8)), pytest.raises(ValueError, match=r"on one device they are \(16, 128, 32\)"):
        dense_step(AG, MXFP8BlockScaling())
    unchecked = jax.shard_map(
        lambda: dense_step(AG, DelayedScaling())[0], in_specs=(), out_specs=jax.P(DP, None, TP), check_vma=False
    )
    with jax.set_mesh(mesh_of(1, 2)), pytest.raises(NotImplementedError, match="check_vma=True"):
        unchecked()
