"""`autocast(enabled=True)` scales by the current values, and keeps the variables of TE's default."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layers import AG, assert_close, mesh_of, normal

import te_cgemm as te
from te_cgemm.recipe import DelayedScaling, Float8CurrentScaling

X = normal(0, (2, 16, 32), scale=1e-4)
LINEN = {
    "fp8_metas": te.flax.LayerNormMLP(32, collective_gemm=True),
    "_overwrite_with_gradient": nn.Dense(32, dot_general_cls=te.flax.make_dot_general_cls(None, AG.forward)),
}


@pytest.fixture(autouse=True)
def _on_two_devices():
    with jax.set_mesh(mesh_of(1, 2)):
        yield


def small_loss(outputs):
    return jnp.sin(jax.tree.leaves(outputs)[0]).sum() * 1e-9


def assert_same(actual, expected):
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-6), actual, expected)


@pytest.mark.parametrize("block", [te.autocast, te.fp8_autocast])
def test_sets_are_for_current_scaling(block):
    with block(True):
        assert te.QuantizerFactory.create_set() == te.QuantizerFactory.create_set(fp8_recipe=Float8CurrentScaling())


@pytest.mark.parametrize("collection", LINEN)
def test_a_linen_checkpoint_and_loop_for_delayed_scaling_go_on(collection):
    layer = LINEN[collection]
    init, grad = jax.jit(layer.init), jax.jit(jax.grad(lambda variables: small_loss(layer.apply(variables, X))))
    with te.autocast(True, DelayedScaling()):
        stored = nn.unbox(init(jax.random.key(0), X))
        stored |= {collection: grad(stored)[collection]}
    with te.autocast(True, Float8CurrentScaling()):
        assert collection not in init(jax.random.key(0), X)
        expected = grad({"params": stored["params"]})
    with te.autocast(True):
        assert jax.tree.map(np.shape, nn.unbox(init(jax.random.key(0), X))) == jax.tree.map(np.shape, stored)
        assert_same(grad({"params": stored["params"]}), expected)
        grads = grad(stored)
        assert_same(grads["params"], expected["params"])
        assert_same(te.next_fp8_state(stored[collection], grads[collection]), stored[collection])


def test_a_scan_that_lifts_no_fp8_state_needs_none():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return te.flax.DenseGeneral(32, collective_op=AG.forward)(x), None

    axes = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: None}}
    with te.autocast(True):
        variables = jax.eval_shape(
            nn.scan(Block, split_rngs={"params": True}, length=2, **axes)().init, jax.random.key(0), X
        )
    assert list(variables) == ["params"]


def test_an_nnx_checkpoint_for_delayed_scaling_merges():
    def build():
        hook = te.nnx.make_dot_general_cls(None, AG.forward)()
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(32, 32, dot_general=hook, rngs=rngs), te.nnx.DenseGeneral(32, 8, rngs=rngs))

    grad = nnx.jit(nnx.grad(lambda model: small_loss(model(X))))
    with te.autocast(True, DelayedScaling()):
        stored = nnx.state(build())
    with te.autocast(True, Float8CurrentScaling()):
        expected = grad(build())
    with te.autocast(True):
        actual = grad(nnx.merge(nnx.graphdef(build()), stored))
    assert_same(jax.tree.leaves(actual), jax.tree.leaves(expected))
