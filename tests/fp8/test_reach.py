"""FP8 through the hooks, `share_gather` and Transformer Engine's arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.lax import DotAlgorithmPreset, Precision
from layers import AG, DP, LAST, NONE, RS, assert_close, mesh_of, normal

import te_cgemm as te
from te_cgemm.recipe import DelayedScaling, Float8CurrentScaling, Format, MXFP8BlockScaling

X, KERNEL, DIMS = normal(0, (2, 64, 64)), normal(1, (64, 64), scale=0.2), (LAST, ((), ()))
CURRENT, DELAYED = Float8CurrentScaling(), DelayedScaling(amax_history_len=3)
each_op = pytest.mark.parametrize("op_set", [NONE, AG, RS], ids=["none", "all_gather", "reduce_scatter"])


def value_and_grads(function, *args):
    def step(*args):
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(jax.tree.map(jnp.cos, y))

    return jax.jit(step)(*args)


def dense_with(recipe):
    return value_and_grads(
        lambda x, kernel, quantizers: te.dense(x, kernel, None, LAST, quantizer_set=quantizers),
        *(X, KERNEL, te.QuantizerFactory.create_set(fp8_recipe=recipe)),
    )


def assert_all_close(actual, expected):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.asarray(ours) - theirs) <= 2e-3 * np.linalg.norm(theirs)


@each_op
@pytest.mark.parametrize("recipe", [CURRENT, MXFP8BlockScaling()], ids=["current", "mxfp8"])
def test_the_hook_quantizes_under_autocast(op_set, recipe):
    hook = te.collective_dot_general(op_set.forward)
    with jax.set_mesh(mesh_of(2, 2)), te.autocast(True, recipe):
        actual = value_and_grads(lambda x, kernel: hook(x, kernel, DIMS), X, KERNEL)
    assert_all_close(actual, dense_with(recipe))


def test_with_no_mesh_the_hook_quantizes_and_gives_the_dtype_that_is_asked_for():
    with te.autocast(True, CURRENT):
        y = te.collective_dot_general(AG.forward)(X, KERNEL, DIMS, preferred_element_type=jnp.bfloat16)
    assert y.dtype == jnp.bfloat16
    assert_close(y, dense_with(CURRENT)[0], 1e-2)


@pytest.mark.parametrize("recipe", [None, DELAYED], ids=["default", "delayed"])
def test_a_hook_or_an_einsum_that_cannot_hold_the_state_scales_by_the_current_values(recipe):
    hook, einsum = te.collective_dot_general(AG.forward), te.collective_einsum(AG.forward)
    with jax.set_mesh(mesh_of(2, 2)), te.autocast(True, recipe):
        assert_all_close(value_and_grads(lambda x, kernel: hook(x, kernel, DIMS), X, KERNEL), dense_with(CURRENT))
        assert_all_close(value_and_grads(lambda *args: einsum("bsh,hf->bsf", *args), X, KERNEL), dense_with(CURRENT))


def test_a_hook_that_cannot_quantize_refuses():
    with te.autocast(True), pytest.raises(ValueError, match=r"batch dims, which FP8 lacks. Use lax.dot_general"):
        te.collective_dot_general(NONE.forward)(X, X, (((2,), (2,)), ((0,), (0,))))
    with te.autocast(True), pytest.raises(ValueError, match=r"not a projection.*jnp.einsum"):
        te.collective_einsum(NONE.forward)("bsh,bth->bst", X, X)


@each_op
def test_the_hook_classes_hold_the_state(op_set):
    y, (dx, d_kernel, state) = dense_with(DELAYED)
    expected = y, dx, d_kernel, state.x.scale, state.dgrad.amax_history
    with jax.set_mesh(mesh_of(2, 2)):
        layer = nn.Dense(64, False, dot_general_cls=te.flax.make_dot_general_cls(DELAYED, op_set.forward))
        variables = jax.jit(layer.init)(jax.random.key(0), X) | {"params": {"kernel": KERNEL}}
        y, (grads, dx) = value_and_grads(layer.apply, variables, X)
        (state,) = grads["_overwrite_with_gradient"].values()
        assert_all_close((y, dx, grads["params"], state["x_scale"], state["grad_amax_history"]), expected)

        hook = te.nnx.make_dot_general_cls(DELAYED, op_set.forward)()
        layer = nnx.Linear(64, 64, use_bias=False, kernel_init=lambda *_: KERNEL, dot_general=hook, rngs=nnx.Rngs(0))
        graph, variables = nnx.split(layer)
        y, (grads, dx) = value_and_grads(lambda variables, x: nnx.merge(graph, variables)(x), variables, X)
        state = grads["dot_general"]
        assert_all_close((y, dx, grads["kernel"], state["x_scale"], state["grad_amax_history"]), expected)
    assert te.flax.make_dot_general_cls(DELAYED) is te.flax.make_dot_general_cls(DELAYED)


class Projections(nn.Module):
    @nn.compact
    def __call__(self, x):
        hook = te.flax.make_dot_general_cls(None, AG.forward)
        layers = [
            te.flax.DenseGeneral(64, use_bias=False, collective_op=AG.forward),
            nn.Dense(64, False, dot_general_cls=hook),
        ]
        return jnp.concatenate(te.share_gather(x, *layers), axis=-1)


@pytest.mark.parametrize("recipe", [CURRENT, DELAYED, MXFP8BlockScaling()], ids=["current", "delayed", "mxfp8"])
def test_layers_that_share_a_gather_act_as_one_layer_with_their_weights_side_by_side(recipe):
    kernels = {"DenseGeneral_0": {"kernel": KERNEL}, "Dense_0": {"kernel": 5 * KERNEL.T}}
    whole = te.flax.DenseGeneral(128, use_bias=False)
    with te.autocast(True, recipe):
        stacked = whole.init(jax.random.key(0), X) | {"params": {"kernel": np.hstack([KERNEL, 5 * KERNEL.T])}}
        y, (expected, dx) = value_and_grads(whole.apply, stacked, X)
        with jax.set_mesh(mesh_of(1, 2)):
            variables = jax.jit(Projections().init)(jax.random.key(0), X) | {"params": kernels}
            ours, (grads, our_dx) = value_and_grads(Projections().apply, variables, X)
            with te.use_backend("ring"):
                assert str(jax.make_jaxpr(Projections().apply)(variables, X)).count("ppermute") == 1
    d_kernel = np.hstack([grads["params"][name]["kernel"] for name in kernels])
    assert_all_close((ours, our_dx, d_kernel), (y, dx, expected["params"]))
    for collection in ("fp8_metas", "_overwrite_with_gradient"):
        assert_all_close(grads.get(collection), expected.get("fp8_metas"))


def test_layers_with_different_recipes_cannot_share():
    def layer(recipe):
        quantizers = te.QuantizerFactory.create_set(fp8_recipe=recipe)
        return lambda x: te.dense(x, KERNEL, None, LAST, collective_op_set=AG, quantizer_set=quantizers)

    with jax.set_mesh(mesh_of(1, 2)), pytest.raises(ValueError, match="gathers differ"):
        te.share_gather(X, layer(CURRENT), layer(None))


def dots_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general" and equation.invars[1].aval.ndim:
            yield {each.aval.dtype.itemsize for each in equation.invars}, equation.params["precision"][0]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from dots_in(inner)


@each_op
def test_precision_reaches_every_gemm_of_both_passes(op_set, monkeypatch):
    def precisions(asked=None, default=None):
        def loss(x, kernel):
            with te.autocast(True, CURRENT), jax.default_matmul_precision(default):
                return te.collective_dot_general(op_set.forward)(x, kernel, DIMS, asked).sum()

        with jax.set_mesh(mesh_of(1, 2)):
            sizes, found = zip(*dots_in(jax.make_jaxpr(jax.grad(loss, (0, 1)))(X, KERNEL).jaxpr), strict=True)
        assert all(each == {1} for each in sizes)
        return set(found)

    fast, precise = {Precision.DEFAULT}, {Precision.HIGHEST}
    assert precisions() == precisions("default", "highest") == fast
    assert precisions(DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM) == fast
    assert precisions((Precision.DEFAULT, Precision.HIGH)) == precisions(None, "float32") == precise
    with pytest.raises(ValueError, match=r"does not fit FP8 operands.*autocast\(enabled=False\)"):
        precisions(DotAlgorithmPreset.BF16_BF16_F32_X3)
    monkeypatch.setenv("NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION", "1")
    assert precisions() == precise


def test_a_check_keeps_the_fp8_arithmetic_of_training():
    seen = []

    def layer(x, kernel):
        def both(x, kernel):
            return (
                te.dense(x, kernel, None, LAST, quantizer_set=te.QuantizerFactory.create_set(fp8_recipe=CURRENT))
                @ kernel
            )

        seen.append(list(dots_in(jax.make_jaxpr(both)(x, kernel).jaxpr)))
        return both(x, kernel)

    te.check_gradients(layer, lambda x, kernel: x @ kernel @ kernel, X, KERNEL, limit=0.2)
    assert seen == [[({1}, Precision.DEFAULT), ({4}, Precision.HIGHEST)]]


@each_op
def test_the_backward_pass_keeps_only_the_fp8_copies(op_set):
    quantizers = te.QuantizerFactory.create_set(fp8_recipe=CURRENT)

    def pull_back(x, kernel):
        return jax.vjp(
            lambda *a: te.dense(*a, None, LAST, collective_op_set=op_set, quantizer_set=quantizers), x, kernel
        )[1]

    with jax.set_mesh(mesh_of(1, 2, fsdp=2)):
        saved = [each for each in jax.tree.leaves(jax.jit(pull_back)(X, KERNEL)) if each.size > 8]
    assert sorted((each.size, each.dtype.itemsize) for each in saved) == [(KERNEL.size, 1), (X.size, 1)]


@pytest.mark.parametrize("explicit", [False, True])
def test_the_plain_path_on_a_mesh_and_inside_a_shard_map(explicit):
    def layer(x, kernel):
        return te.dense(x, kernel, None, LAST, quantizer_set=te.QuantizerFactory.create_set(fp8_recipe=CURRENT))

    expected = dense_with(CURRENT)
    with jax.set_mesh(mesh_of(2, 2, explicit=explicit)):
        x = jax.device_put(X, jax.P(DP))
        assert_all_close(value_and_grads(layer, x, KERNEL), expected)
        mapped = jax.shard_map(layer, in_specs=(jax.P(DP), jax.P()), out_specs=jax.P(DP))
        assert_all_close(value_and_grads(mapped, x, KERNEL), expected)


def test_create_set_takes_tes_arguments():
    create, e4m3 = te.QuantizerFactory.create_set, jnp.float8_e4m3fn
    modes = te.ScalingMode
    assert create(2, modes.CURRENT_TENSOR_SCALING, e4m3, e4m3, True) == create(
        2, fp8_recipe=Float8CurrentScaling(fp8_format=Format.E4M3)
    )
    with te.autocast(True, CURRENT):
        assert create(scaling_mode=modes.NO_SCALING, is_2x2x=False) == te.noop_quantizer_set
    metas = te.QuantizeMetaSet(*(te.QuantizeMeta(scale=np.float32([n]), margin=n) for n in (2, 3, 4)))
    made = create(fp8_recipe=DELAYED, quantize_meta_set=metas)
    assert [(each.scale, each.recipe.margin) for each in made.all()] == [(2, 2), (3, 3), (4, 4)]
    for arguments, error, text in [
        ({"scaling_mode": modes.NO_SCALING, "fp8_recipe": CURRENT}, ValueError, "Pass one of them"),
        ({"fp8_recipe": CURRENT, "fwd_dtype": jnp.bfloat16}, ValueError, "float8_e4m3fn"),
        ({"fp8_recipe": CURRENT, "quantize_meta_set": metas}, ValueError, "lacks.*pass fp8_recipe=.*DelayedScaling"),
        ({"scaling_mode": "delayed"}, NotImplementedError, "DELAYED_TENSOR_SCALING"),
        ({"n_groups": 2, "fp8_recipe": DELAYED}, NotImplementedError, "n_groups"),
    ]:
        with pytest.raises(error, match=text):
            create(**arguments)
