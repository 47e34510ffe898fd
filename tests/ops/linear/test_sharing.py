"""`share_gather` leaves all that a layer does beside its GEMM as it is."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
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


def assert_as_one_by_one(results):
    """`results` takes the function that calls the layers."""
    with jax.set_mesh(mesh_of(2, 2)), te.use_backend("ring"):
        expected, shared = (jax.jit(partial(results, call)) for call in (one_by_one, te.share_gather))
        assert str(jax.make_jaxpr(shared)()).count("ppermute") == 1
        actual, expected = shared(), expected()
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), actual, expected)


def test_linen_layers_with_one_stream_of_keys_one_list_of_sown_values_and_unnamed_modules():
    class Block(nn.Module):
        call: Callable

        @nn.compact
        def __call__(self, x):
            drop = nn.Dropout(0.5, deterministic=False)

            def layer(x):
                y = nn.Dense(8, dot_general=GATHER)(x)
                self.sow("losses", "projection", y)
                return drop(nn.RMSNorm(scale_init=nn.initializers.normal(1))(y))

            return self.call(x, layer, layer, layer)

    variables = {"params": Block(one_by_one).init(jax.random.key(0), X)["params"]}
    assert_as_one_by_one(lambda call: Block(call).apply(variables, X, rngs=jax.random.key(1), mutable="losses"))


class Projections(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.q, self.k = (nnx.Linear(32, 8, dot_general=GATHER, rngs=rngs) for _ in range(2))
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def project(self, linear, x):
        y = linear(x)
        self.sow(nnx.Intermediate, "projection", y)
        return self.drop(y)


def test_nnx_layers_with_one_stream_of_keys_and_one_list_of_sown_values():
    def results(call):
        model = Projections()
        outputs = call(X, partial(model.project, model.q), lambda x: model.project(model.k, x))
        return outputs, model.projection.get_value()

    assert_as_one_by_one(results)


def test_layers_that_take_keys_from_one_iterator():
    def results(call):
        keys = iter(jax.random.split(jax.random.key(0)))

        def layer(x):
            y = te.dense(x, normal(1, (32, 8)), None, LAST, collective_op_set=AG)
            return y * jax.random.bernoulli(next(keys), 0.5, y.shape)

        return call(jnp.asarray(X), layer, layer)

    assert_as_one_by_one(results)


class Racing(nn.Module):
    effect: Callable

    @nn.compact
    def __call__(self, x):
        def layer(x):
            self.effect(self, x)
            y = GATHER(x, jnp.ones((32, 8)), (LAST, ((), ())))
            self.effect(self, y)
            return y

        return te.share_gather(x, layer, layer)


@pytest.mark.parametrize(
    ("effect", "name"),
    [
        (lambda module, x: module.make_rng("params"), "the stream of keys 'params'"),
        (lambda module, x: module.sow("losses", "both", x), "the variable losses/both"),
        (lambda module, x: nn.RMSNorm()(x), "the numbering of unnamed RMSNorm modules"),
    ],
    ids=["keys", "sown", "names"],
)
def test_linen_state_that_changes_on_both_sides_of_the_gathers_is_refused(effect, name):
    with (
        jax.set_mesh(mesh_of(2, 2)),
        pytest.raises(ValueError, match=f"changes {name} after.*what share_gather returns"),
    ):
        jax.eval_shape(Racing(effect).init, jax.random.key(0), X)


def test_so_is_nnx_state():
    model = Projections()

    def layer(x):
        return model.drop(GATHER(x, model.drop(model.q.kernel[...]), (LAST, ((), ()))))

    with jax.set_mesh(mesh_of(2, 2)), pytest.raises(ValueError, match="changes the variable drop/rngs/count after"):
        te.share_gather(X, layer, layer)


def test_after_an_error_every_layer_has_left_its_blocks():
    left = []

    def layer(block, x):
        try:
            with block:
                return te.dense(x, normal(1, (32, 8)), None, LAST, collective_op_set=AG)
        finally:
            left.append(block)

    blocks = jax.default_matmul_precision("highest"), nn.logical_axis_rules([("a", "b")]), jax.debug_nans(True)
    with jax.set_mesh(mesh_of(2, 2)), pytest.raises(ValueError, match=r"an option of JAX.*Put that around"):
        te.share_gather(X, *(partial(layer, block) for block in blocks))
    assert left == list(reversed(blocks))
    assert not any([jax.config.jax_default_matmul_precision, nn.get_logical_axis_rules(), jax.config.jax_debug_nans])
