"""`share_gather` leaves all that a layer does beside its GEMM as it is."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from layers import AG, LAST, assert_close, mesh_of, normal

import te_cgemm as te

GATHER, X = te.collective_dot_general(AG.forward), normal(0, (4, 16, 32))


class Branch(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "input", x.mean())
        y = nn.Dense(64, dot_general=GATHER)(x)
        self.sow("losses", "output", jnp.mean(y**2))
        return nn.Dropout(0.5, deterministic=False)(nn.BatchNorm(False, momentum=0.5)(y))


def block_of(call, *layers):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return call(x, *layers)

    return Block()


def one_by_one(x, *layers):
    return tuple(layer(x) for layer in layers)


def test_parameters_sown_values_statistics_and_dropout_are_those_without_it():
    layers = [lambda x: Branch()(x), lambda x: nn.RMSNorm()(nn.Dense(8, dot_general=GATHER)(x)), lambda x: Branch()(x)]

    def results(call):
        block = block_of(call, *layers)
        variables = block.init(jax.random.key(0), X)
        return variables, block.apply(variables, X, rngs=jax.random.key(1), mutable=["losses", "batch_stats"])

    expected = jax.jit(lambda: results(one_by_one))()
    with jax.set_mesh(mesh_of(2, 2)):
        actual = jax.jit(lambda: results(te.share_gather))()
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), actual, expected)


def test_each_is_called_once_and_outside_the_blocks_of_the_one_before():
    calls = []

    def layer(x):
        calls.append(jax.config.jax_default_matmul_precision)
        with jax.default_matmul_precision("highest"):
            return te.dense(x, normal(len(calls), (32, 8)), None, LAST, collective_op_set=AG)

    with jax.set_mesh(mesh_of(2, 2)):
        outputs = te.share_gather(X, layer, layer, layer)
    assert calls == [None] * 3
    for seed, y in enumerate(outputs, 1):
        assert_close(y, X @ normal(seed, (32, 8)), 1e-5)


def test_a_module_that_would_get_another_layers_name_is_refused():
    def layer(x):
        y = nn.Dense(8, dot_general=GATHER)(x)
        return nn.RMSNorm()(y)

    with jax.set_mesh(mesh_of(2, 2)), pytest.raises(ValueError, match=r"unnamed Linen module.*Give it the name"):
        jax.eval_shape(block_of(te.share_gather, layer, layer).init, jax.random.key(0), X)
