"""Delayed scaling in the loops that people really write."""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from layers import AG, LAST, NONE, RS, mesh_of, normal

import te_cgemm as te
from te_cgemm.recipe import DelayedScaling, Float8CurrentScaling, Format

X, KERNEL = normal(0, (4, 8, 32)) * np.float32([1, 3, 9, 2])[:, None, None], normal(1, (32, 32), scale=0.2)
RECIPE = DelayedScaling(amax_history_len=4)
each_op = pytest.mark.parametrize("op_set", [NONE, AG, RS], ids=["none", "all_gather", "reduce_scatter"])


@pytest.fixture(autouse=True)
def _on_two_devices():
    with jax.set_mesh(mesh_of(1, 2)):
        yield


def dense(x, quantizers, op_set=AG, kernel=KERNEL):
    return te.dense(x, kernel, None, LAST, collective_op_set=op_set, quantizer_set=quantizers)


def new_set(recipe=RECIPE):
    return te.QuantizerFactory.create_set(fp8_recipe=recipe)


def error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_equal(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, expected)


USES = {
    "loop": lambda layer, x: jnp.stack([layer(part) for part in x]),
    "scan": jax.lax.map,
    "remat": lambda layer, x: jax.lax.map(jax.checkpoint(layer), x),
    "vmap": lambda layer, x: jax.vmap(layer)(x),
}


@functools.cache
def four_uses(use):
    def loss(quantizers, kernel, x):
        return jnp.sum(USES[use](lambda part: dense(part, quantizers, kernel=kernel), x[:, None]) ** 2) * 1e-7

    return jax.jit(jax.grad(loss, (0, 1)))


@pytest.mark.parametrize("use", USES)
@pytest.mark.every_jax
def test_the_states_of_several_uses_become_one(use):
    state, newest = new_set(), np.abs(X).max((1, 2)).sum()
    for factor in (2, 1, 1):
        state = te.next_fp8_state(state, four_uses(use)(state, KERNEL, factor * X)[0], RECIPE)
    assert_equal(state.x.amax_history, newest * np.float32([0, 2, 1, 1]))
    assert_equal(state.x.scale, 448 / (2 * newest))
    assert_equal(state.kernel.scale, 448 / (4 * np.abs(KERNEL).max()))


@pytest.mark.parametrize(
    "recipe",
    [RECIPE, DelayedScaling(2, Format.E4M3, 3, "most_recent"), DelayedScaling(amax_history_len=1)],
    ids=["max", "most_recent", "one_step"],
)
def test_a_summed_state_that_is_just_copied_over_the_old_one_stays_right(recipe):
    """Flax's TrainState does that."""
    state, rows = new_set(recipe), X.reshape(-1, 32)
    for _ in range(40):
        state, d_kernel = four_uses("scan")(state, KERNEL, X)
    assert error(d_kernel, 2e-7 * rows.T @ rows @ KERNEL) < 0.1
    assert error(jax.jit(dense)(X, state), X @ KERNEL) < 0.05
    assert state.x.mended().scale * np.abs(X).max() > 448 / 4 / 2**recipe.margin


def test_uses_that_see_only_zeros_leave_the_scale_alone():
    state = new_set()
    for _ in range(2):
        state = te.next_fp8_state(state, four_uses("scan")(state, KERNEL, 0 * X)[0])
    assert (state.x.scale, state.dgrad.scale) == (1, 1)


def test_a_skipped_layer_of_a_scan_keeps_its_state():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, used):
            layer = te.flax.DenseGeneral(32, collective_op=AG.forward)
            if self.is_initializing():
                return layer(x), None
            return nn.cond(used, lambda layer, x: layer(x), lambda layer, x: x, layer, x), None

    axes = {"variable_axes": {"params": 0, "fp8_metas": 0}, "metadata_params": {nn.PARTITION_NAME: None}}
    model = nn.scan(Block, split_rngs={"params": True}, **axes)()
    grad = jax.jit(jax.grad(lambda variables, used: jnp.sum(model.apply(variables, X, used)[0] ** 2)))
    with te.autocast(True, RECIPE):
        variables, states = nn.unbox(jax.jit(model.init)(jax.random.key(0), X, np.ones(2, bool))), []
        for used in ([True, True], [False, True]):
            grads = grad(variables, np.array(used))
            variables = te.update_collections({"fp8_metas": grads["fp8_metas"]}, variables)
            states.append(variables["fp8_metas"]["DenseGeneral_0"])
        copied = grad(grads | {"params": variables["params"]}, np.ones(2, bool))
    assert_equal(*(jax.tree.map(lambda each: each[0], state) for state in states))
    assert [np.count_nonzero(each) for each in states[1]["x_amax_history"]] == [1, 2]
    assert all(np.isfinite(each).all() for each in jax.tree.leaves(copied))


def test_a_state_that_is_loaded_in_place_of_another_is_left_as_it_is():
    trained, fresh = ({"x_scale": np.float32([448 / n]), "x_amax_history": np.float32([0, 1, n])} for n in (7, 2))
    fresh["x_amax_history"] *= 0
    for new, old in ((trained, fresh), (fresh, trained), (jax.tree.map(lambda _: jax.P(), fresh), fresh)):
        with te.autocast(True, RECIPE):
            result = te.update_collections({"fp8_metas": new}, {"fp8_metas": old})["fp8_metas"]
        jax.tree.map(np.testing.assert_array_equal, result, new)
    with pytest.raises(ValueError, match="Only one of state and grads has /params"):
        te.next_fp8_state(fresh, fresh | {"params": 1})


def small_loss(layer):
    return jnp.mean(jax.tree.leaves(layer(X))[0] ** 2) * 1e-6


@pytest.mark.parametrize("name", ["DenseGeneral", "LayerNormMLP"])
@pytest.mark.parametrize("collective", [False, True])
def test_nnx_code_that_differentiates_only_the_parameters_outgrows_no_scale(name, collective):
    options = {"collective_gemm": True} if name == "LayerNormMLP" else {"collective_op": AG.forward}
    build = functools.partial(getattr(te.nnx, name), 32, 64, **options if collective else {})
    expected = nnx.jit(nnx.grad(small_loss))(build(rngs=nnx.Rngs(0)))
    with te.autocast(True, RECIPE):
        layer = build(rngs=nnx.Rngs(0))
        for path, variable in nnx.to_flat_state(nnx.state(layer, te.nnx.Fp8Meta)):  # As from an early checkpoint.
            variable[...] = jnp.full_like(variable[...], 448e3 if path[-1].endswith("scale") else 1e-3)
        actual = nnx.jit(nnx.grad(small_loss))(layer)
    assert max(map(error, *map(jax.tree.leaves, (actual, expected)))) < 0.15


def test_the_nnx_step_beside_optax():
    @nnx.jit
    def step(model, optimizer):
        grads = nnx.grad(small_loss, argnums=nnx.DiffState(0, (nnx.Param, te.nnx.Fp8Meta)))(model)
        optimizer.update(model, grads)
        states = nnx.state(model, te.nnx.Fp8Meta), nnx.state(grads, te.nnx.Fp8Meta)
        nnx.update(model, te.next_fp8_state(*states, RECIPE))

    with te.autocast(True, RECIPE):
        layer = te.nnx.DenseGeneral(32, 32, collective_op=AG.forward, rngs=nnx.Rngs(0))
        model = nnx.Sequential(layer, lambda x: 0 * x + X, layer)  # Tied weights.
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer)
    assert_equal(layer.x_scale[...], 448 / (2 * np.abs(X).max()))
    assert_equal(layer.x_amax_history[...], 2 * np.abs(X).max() * np.float32([0, 0, 1, 1]))


@functools.partial(jax.jit, static_argnums=0)
def results(op_set, x, dy, quantizers):
    y, pull_back = jax.vjp(lambda x, kernel, q: dense(x, q, op_set, kernel), x, KERNEL, quantizers)
    return y, *pull_back(dy + jnp.zeros_like(y))


@each_op
@pytest.mark.parametrize("recipe", [Float8CurrentScaling(), RECIPE], ids=["current", "delayed"])
def test_extreme_values(op_set, recipe):
    dy = normal(2, X.shape)
    for size in (1e-34, 1e35, 2e-38, 1e-44, 0):
        x = np.float32(size) * X
        state = te.next_fp8_state(new_set(recipe), results(op_set, x, dy, new_set(recipe))[3], recipe)
        y, dx, d_kernel, state = results(op_set, x, dy, state)
        assert all(np.isfinite(each).all() for each in jax.tree.leaves((y, d_kernel, state))), size
        assert error(dx, dy @ KERNEL.T) < 0.1
        if size > 1e-35:
            assert error(y, x @ KERNEL) < 0.1, size
            assert error(d_kernel, x.reshape(-1, 32).T @ dy.reshape(-1, 32)) < 0.1, size
    first = np.indices(X.shape).sum(0) == 0
    for value in np.float32([np.inf, -np.inf, np.nan]):
        y, _, d_kernel, _ = results(op_set, np.where(first, value, X), dy, new_set(recipe))
        assert not np.isfinite([y[0, 0], d_kernel[0]]).any()
        _, dx, d_kernel, state = results(op_set, X, np.where(first, value, dy), new_set(recipe))
        assert not np.isfinite([dx[0, 0], d_kernel[:, 0]]).any()
        assert all(np.isfinite(each).all() for each in jax.tree.leaves(state))


@each_op
@pytest.mark.parametrize("size", [1e-6, 1e4])
def test_a_tensor_with_no_history_is_measured(op_set, size):
    x, dy = np.float32(size) * X, normal(2, X.shape, scale=size**2)
    assert_equal(results(op_set, x, dy, new_set())[:3], results(op_set, x, dy, new_set(Float8CurrentScaling()))[:3])
    assert error(jax.jit(dense, static_argnums=2)(x, new_set(), op_set), x @ KERNEL) < 0.05


def test_a_state_that_was_unscaled_like_a_gradient_does_no_harm():
    dy, state = normal(2, X.shape), new_set()
    for _ in range(3):
        y, dx, _, state = results(AG, X, dy, state)
        state = jax.tree.map(lambda leaf: leaf / 2**15, state)
    assert max(error(y, X @ KERNEL), error(dx, dy @ KERNEL.T)) < 0.1


def test_a_scale_that_is_given_without_a_history_is_used():
    def made(scale):
        metas = te.QuantizeMetaSet(*[te.QuantizeMeta(scale=np.float32([scale]))] * 3)
        return te.QuantizerFactory.create_set(fp8_recipe=RECIPE, quantize_meta_set=metas).x

    assert_equal([made(3).scale_for(jnp.float32(7)), made(1).scale_for(jnp.float32(7))], [3, 64])


def test_a_new_layer_that_shares_a_gather_with_a_trained_one_is_measured():
    x = 1e-4 * X
    trained = results(AG, x, X, new_set())[3]
    layers = [functools.partial(dense, quantizers=state) for state in (trained, new_set())]
    assert error(jax.jit(lambda: te.share_gather(x, *layers))()[1], x @ KERNEL) < 0.05


@pytest.mark.parametrize("ambient", [None, DelayedScaling(4), DelayedScaling(0, Format.E4M3, 4, "most_recent")])
def test_a_state_is_advanced_by_its_own_recipe(ambient):
    layer = nn.Dense(32, False, dot_general_cls=te.flax.make_dot_general_cls(RECIPE, AG.forward))
    variables, state = jax.jit(layer.init)(jax.random.key(0), X), new_set()
    grad, name = jax.jit(jax.grad(lambda variables, x: layer.apply(variables, x).sum())), "_overwrite_with_gradient"
    with te.autocast(True, ambient):
        for factor in (9, 1):
            variables = te.update_collections({name: grad(variables, factor * X)[name]}, variables)
            state = te.next_fp8_state(state, four_uses("scan")(state, KERNEL, factor * X)[0])
    (of_hook,) = variables[name].values()
    assert_equal(of_hook["x_amax_history"], np.abs(X).max() * np.float32([0, 0, 9, 1]))
    assert_equal(of_hook["x_scale"], 448 / 9 / np.abs(X).max())
    assert_equal(state.x.scale, 448 / 9 / np.abs(X).max((1, 2)).sum())


@each_op
@pytest.mark.parametrize("recipe", [Float8CurrentScaling(), RECIPE], ids=["current", "delayed"])
def test_a_nan_or_an_infinity_leaves_the_other_tokens_right(op_set, recipe):
    first, dy = np.indices(X.shape).sum(0) == 0, normal(2, X.shape)
    for size, value in itertools.product(np.float32([1e-7, 1e5]), np.float32([np.inf, np.nan])):
        y, dx, _, _ = results(op_set, *(np.where(first, value, size * array) for array in (X, dy)), new_set(recipe))
        assert error(y[1:], size * X[1:] @ KERNEL) < 0.05
        assert error(dx[1:], size * dy[1:] @ KERNEL.T) < 0.1


def test_an_overflow_that_an_earlier_release_stored_does_not_freeze_the_scale():
    meta = te.QuantizeMeta(scale=[np.inf], amax_history=[0, 1, np.inf, np.nan])
    state = te.QuantizerFactory.create_set(fp8_recipe=RECIPE, quantize_meta_set=te.QuantizeMetaSet(meta, meta, meta))
    y, _, _, state = results(AG, X, X, state)
    assert error(y, X @ KERNEL) < 0.1
    assert_equal(state.x.scale, 448 / np.abs(X).max())


@pytest.mark.parametrize("recipe", [Float8CurrentScaling(), RECIPE], ids=["current", "delayed"])
def test_zero_tokens(recipe):
    y, dx, d_kernel, state = results(NONE, X[:, :0], X[:, :0], new_set(recipe))
    assert y.shape == dx.shape == (4, 0, 32)
    assert not d_kernel.any()
    assert_equal(state.x, new_set(recipe).x)


@each_op
def test_float16_does_not_overflow_before_it_is_unscaled(op_set):
    x = X.astype(np.float16)
    y, dx, d_kernel, _ = results(op_set, x, x, new_set(Float8CurrentScaling()))
    assert (y.dtype, dx.dtype) == (x.dtype, x.dtype)
    rows = X.reshape(-1, 32)
    assert max(error(y, X @ KERNEL), error(dx, X @ KERNEL.T), error(d_kernel, rows.T @ rows)) < 0.1
