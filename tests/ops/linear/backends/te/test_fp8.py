import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformer_engine.jax as theirs
from layers import AG, RS, mesh_of, normal
from transformer_engine.common import recipe as their_recipes

import te_cgemm as te

pytestmark = [pytest.mark.te, pytest.mark.usefixtures("blackwell")]
RECIPES = {
    "current": their_recipes.Float8CurrentScaling(),
    "delayed": their_recipes.DelayedScaling(margin=1, amax_history_len=4),
    "mxfp8": their_recipes.MXFP8BlockScaling(),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
BASE = normal(0, (64, 96))
CORNER = np.indices(BASE.shape).sum(0) == 0
TENSORS = {
    "usual": BASE,
    "zeros": 0 * BASE,
    **{str(value): np.where(CORNER, value, BASE) for value in (1e30, np.inf, np.nan)},
}


def both(recipe):
    return theirs.autocast(True, recipe, theirs.MeshResource()), te.autocast(True, recipe)


@each_recipe
@pytest.mark.parametrize("role", ["x", "dgrad"])
@pytest.mark.parametrize("name", TENSORS)
def test_quantized_values_and_scales_are_equal(recipe, role, name):
    """Where TE would scale by 1, for lack of a history or because of a NaN, we measure the finite entries."""
    x = jnp.asarray(TENSORS[name], jnp.float32)
    with both(recipe)[0], both(recipe)[1]:
        original, ours = (
            getattr(factory.create_set(), role) for factory in (theirs.quantize.QuantizerFactory, te.QuantizerFactory)
        )
    if ours.amax_history is not None:
        ours = ours.after(jnp.float32(3))
        original.scale, original.amax_history = ours.scale, ours.amax_history
    elif not ours.by_block and name in ("inf", "nan"):
        x, spoiled = jnp.where(CORNER, 0, x), x
        assert ours.measure(spoiled).finite == ours.measure(x).finite
        name = "usual"
    for dim in (0, 1) if ours.by_block else (1,):
        expected = original.quantize(x, is_rowwise=dim == 1, is_colwise=dim == 0)
        if ours.by_block:
            values, scales = ours.cast_blocks(x, dim)
            expected_scales = expected.scale_inv.view(jnp.uint8)
            if name == "nan":  # 255 is the scale that means NaN. TE's JAX code rounds it up, and it wraps to 0.
                assert (scales[0, 0], jnp.isnan(values[0, 0]), jnp.isnan(expected.data[0, 0])) == (255, True, True)
                values, expected.data, scales, expected_scales = (
                    each[:, 1:] if dim == 0 else each[1:] for each in (values, expected.data, scales, expected_scales)
                )
        else:
            scale = ours.scale_for(ours.measure(x).finite)
            values, scales, expected_scales = ours.cast(x, scale), 1 / scale, expected.scale_inv[0]
        assert values.dtype == expected.data.dtype
        np.testing.assert_array_equal(scales, expected_scales)
        # TE's JAX code divides a block of zeros by a subnormal, which CPUs flush. Its kernels give 0.
        if name == "zeros":
            assert not values.astype(float).any()
        elif name == "inf":  # TE hides it as the largest finite value.
            np.testing.assert_array_equal(values.astype(float), np.where(CORNER, np.nan, expected.data.astype(float)))
        else:
            np.testing.assert_array_equal(values.astype(float), expected.data.astype(float))


def step(layer, variables, x):
    y, pull_back = jax.vjp(lambda *args: jax.tree.leaves(layer.apply(*args))[0], variables, x)
    return y, *pull_back(jnp.asarray(normal(9, y.shape)))


def with_a_history(layer, variables, x, collection):
    """Without one, TE scales by 1 and we measure."""
    if collection not in variables:
        return variables
    return variables | {collection: step(layer, variables, x)[1][collection]}


@each_recipe
@pytest.mark.parametrize(
    ("name", "collective"),
    [
        ("DenseGeneral", {"collective_op": AG.forward}),
        ("DenseGeneral", {"collective_op": RS.forward}),
        ("LayerNormMLP", {"collective_gemm": True}),
    ],
    ids=["all_gather", "reduce_scatter", "mlp"],
)
def test_results_are_far_closer_to_tes_than_those_are_to_float32(recipe, name, collective):
    original, ours, x = (
        getattr(theirs.flax, name)(128),
        getattr(te.flax, name)(128, **collective),
        jnp.asarray(normal(0, (2, 64, 64))),
    )
    with both(recipe)[0]:
        variables = with_a_history(original, nn.unbox(original.init(jax.random.key(0), x)), x, "fp8_metas")
        expected = step(original, variables, x)
    exact = step(original, {"params": variables["params"]}, x)
    if "grad_0_scale" in (state := variables.get("fp8_metas", {})):  # TE's MLP numbers its gradients from the output.
        for field in ("scale", "amax_history"):
            state[f"grad_0_{field}"], state[f"grad_1_{field}"] = state[f"grad_1_{field}"], state[f"grad_0_{field}"]
    with both(recipe)[1], jax.set_mesh(mesh_of(2, 2)):
        actual = jax.jit(step, static_argnums=0)(ours, variables, x)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    actual, expected, exact = (jax.tree.leaves((y, grads["params"], dx)) for y, grads, dx in (actual, expected, exact))
    for a, b, c in zip(actual, expected, exact, strict=True):
        assert np.linalg.norm(np.asarray(a) - b) <= max(np.linalg.norm(b - c) / 4, 1e-6 * np.linalg.norm(c))


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_delayed_scalings_state_matches_over_ten_steps(algorithm):
    recipe = their_recipes.DelayedScaling(margin=1, amax_history_len=4, amax_compute_algo=algorithm)
    original, ours = theirs.flax.DenseGeneral(128), te.flax.DenseGeneral(128, collective_op=AG.forward)
    with both(recipe)[0]:
        expected = actual = nn.unbox(original.init(jax.random.key(0), jnp.ones((2, 64, 64))))
    for number, scale in enumerate([1, 50, 2, 0, 0.1, 9, 3, 0.2, 0.3, 7]):
        x = jnp.asarray(normal(number, (2, 64, 64)) * scale)
        with both(recipe)[0]:
            expected = theirs.update_collections({"fp8_metas": step(original, expected, x)[1]["fp8_metas"]}, expected)
        with both(recipe)[1], jax.set_mesh(mesh_of(2, 2)):
            state = jax.jit(step, static_argnums=0)(ours, actual, x)[1]["fp8_metas"]
        actual = te.update_collections({"fp8_metas": state}, actual)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), actual, expected)


def test_recipes_and_options_that_we_lack_raise():
    for recipe in (their_recipes.NVFP4BlockScaling(), their_recipes.Float8CurrentScaling(use_power_2_scales=True)):
        with pytest.raises(NotImplementedError, match=type(recipe).__name__), te.autocast(True, recipe):
            pass


def test_the_hook_opens_the_state_of_tes_hook_and_advances_it_alike():
    recipe, x = RECIPES["delayed"], jnp.asarray(normal(0, (2, 64, 64)))
    original = nn.Dense(128, dot_general_cls=theirs.flax.make_dot_general_cls(recipe))
    ours = nn.Dense(128, dot_general_cls=te.flax.make_dot_general_cls(recipe, AG.forward))
    with theirs.autocast(False, mesh_resource=theirs.MeshResource()):
        variables = with_a_history(original, original.init(jax.random.key(0), x), x, "_overwrite_with_gradient")
        expected = step(original, variables, x)
    with jax.set_mesh(mesh_of(2, 2)):
        actual = jax.jit(step, static_argnums=0)(ours, variables, x)
    assert "x_scale" in actual[1]["_overwrite_with_gradient"]["TEWrapper_dot_general_0"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), actual, expected)


def test_create_set_takes_tes_own_objects():
    from transformer_engine.jax.quantize import QuantizeMeta, QuantizeMetaSet, ScalingMode
    from transformer_engine.jax.quantize.helper import AmaxComputeAlgo

    options = {"margin": 2, "amax_compute_algo": AmaxComputeAlgo.MOST_RECENT}
    meta = QuantizeMeta(scale=jnp.full(1, 3.0), amax_history=jnp.arange(4.0), **options)
    arguments = 1, ScalingMode.DELAYED_TENSOR_SCALING, jnp.float8_e4m3fn, jnp.float8_e5m2, True
    expected, actual = (
        factory.create_set(*arguments, quantize_meta_set=QuantizeMetaSet(meta, meta, meta)).dgrad
        for factory in (theirs.quantize.QuantizerFactory, te.QuantizerFactory)
    )
    x = jnp.asarray(BASE)
    np.testing.assert_array_equal(
        actual.cast(x, actual.scale_for(jnp.abs(x).max())), expected.quantize(x, True, False).data
    )
    np.testing.assert_allclose(actual.after(jnp.abs(x).max()).scale, expected.scale, rtol=1e-6)
    with pytest.raises(NotImplementedError, match="NVFP4_1D_SCALING"):
        te.QuantizerFactory.create_set(scaling_mode=ScalingMode.NVFP4_1D_SCALING)
