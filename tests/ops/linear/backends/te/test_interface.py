import dataclasses
import importlib
import inspect
import pkgutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformer_engine.jax as theirs
from layers import AG, DP, RS, TP, assert_close, mesh_of, normal
from models import step_of
from transformer_engine.common import recipe as their_recipes
from transformer_engine.jax import cpp_extensions, dense, layernorm_dense, layernorm_mlp, moe, sharding

import te_cgemm as te
import te_cgemm.jax

pytestmark = pytest.mark.te

FUNCTIONS = [
    dense.dense,
    moe.moe,
    cpp_extensions.gemm,
    layernorm_dense.layernorm_dense,
    layernorm_mlp.layernorm_mlp,
    theirs.autocast,
    theirs.fp8_autocast,
]
LAYERS = ["LayerNorm", "DenseGeneral", "LayerNormDenseGeneral", "LayerNormMLP"]
PLAIN = ["gelu", "silu", "relu", "quick_gelu", "squared_relu"]
ACTIVATIONS = [(name,) for name in PLAIN] + [(name, "linear") for name in [*PLAIN, "sigmoid"]]
ACTIVATIONS += [("clamped_silu", "clamped_linear"), ("linear", "silu")]
NORMS = [{"layernorm_type": "rmsnorm"}, {}, {"zero_centered_gamma": True}, {"enable_layernorm": False}]


def comparable(default):
    """Defaults that are the libraries' own objects compare by what they mean."""
    if isinstance(default, tuple):
        return tuple(map(comparable, default))
    return (
        [comparable(each) for each in vars(default).values()]
        if dataclasses.is_dataclass(type(default))
        else getattr(default, "name", default)
    )


def leading_arguments(function, count=None):
    found = [
        each for each in inspect.signature(function).parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    return [(each.name, comparable(each.default)) for each in found if each.name not in ("parent", "name")][:count]


@pytest.mark.parametrize(
    ("ours", "original"),
    [
        (getattr(te, function.__name__), function)
        for function in [*FUNCTIONS, theirs.MeshResource, theirs.update_collections]
    ]
    + [(getattr(te.flax, name), getattr(theirs.flax, name)) for name in LAYERS],
    ids=lambda each: each.__name__,
)
def test_arguments_have_the_same_order_and_defaults(ours, original):
    expected = leading_arguments(original)
    assert leading_arguments(ours, len(expected)) == expected


def test_a_mixtures_options_have_the_same_defaults_and_its_block_the_same_order():
    ours, original = (inspect.signature(each).parameters for each in (te.moe, moe.moe))
    assert {n: comparable(ours[n].default) for n in original} == {
        n: comparable(each.default) for n, each in original.items()
    }
    expected = leading_arguments(theirs.flax._MoEBlock)
    assert leading_arguments(te.flax.MoEBlock, len(expected)) == expected
    assert [name for name, _ in leading_arguments(te.grouped_dense)] == list(
        inspect.signature(dense.grouped_dense).parameters
    )


def test_a_mixtures_parameters_are_tes_to_the_bit(monkeypatch):
    """TE's own block declares them. What it would then compute needs its CUDA kernels."""
    monkeypatch.setattr(importlib.import_module("transformer_engine.jax.flax.moe"), "moe", lambda *_, **__: None)
    options = {"intermediate_size": 24, "use_ffn_bias": True, "use_expert_routing_bias": True, "dtype": jnp.bfloat16}
    options |= {"score_function": moe.ScoreFunction.SIGMOID, "bias_init": nn.initializers.normal()}
    options |= {"mesh_resource": theirs.MeshResource(dp_resource=DP, ep_resource="expert")}
    with jax.set_mesh(te.make_mesh(2, ep=4)):
        ours, original = (
            jax.jit(block(**options).init)(jax.random.key(0), normal(0, (8, 4, 16)))
            for block in (te.flax.MoEBlock, theirs.flax._MoEBlock)
        )
    assert nn.get_partition_spec(ours) == nn.get_partition_spec(original)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, original)


def test_every_name_under_our_copies_of_tes_paths_is_one_of_tes():
    paths = [each.name for each in pkgutil.walk_packages(te_cgemm.jax.__path__, "te_cgemm.jax.")]
    assert len(paths) >= 10
    for path in ["te_cgemm.jax", "te_cgemm.common.recipe", *paths]:
        original = importlib.import_module(path.replace("te_cgemm", "transformer_engine"))
        own = {each.rpartition(".")[2] for each in paths if each.startswith(path)} | OURS_ALONE.get(path, set())
        assert not [
            name for name in importlib.import_module(path).__all__ if not hasattr(original, name) and name not in own
        ]


OURS_ALONE = {"te_cgemm.jax.sharding": {"extend_logical_axis_rules"}}


def test_tes_own_blocks_are_followed_and_the_innermost_wins(blackwell):
    mesh, x = jax.make_mesh((2, 4), ("replica", "model")), normal(0, (4, 8, 32))
    resource = theirs.MeshResource(dp_resource="replica", tpsp_resource="model")
    layer = te.flax.DenseGeneral(32, collective_op=AG.forward)

    def outcome():
        y, variables = jax.eval_shape(lambda: layer.init_with_output(jax.random.key(0), x))
        assert y.sharding.spec == jax.P("replica", None, "model")
        return variables.get("fp8_metas", {}).get("x_amax_history", x).shape == (7,)

    with jax.set_mesh(mesh):
        with te.autocast(mesh_resource=resource):
            assert not outcome()
            with theirs.autocast(True, their_recipes.DelayedScaling(amax_history_len=7), resource):
                assert outcome()
                with te.autocast(False):
                    assert not outcome()
        with (
            theirs.autocast(True, their_recipes.NVFP4BlockScaling(), resource),
            pytest.raises(NotImplementedError, match="NVFP4BlockScaling is not supported"),
        ):
            outcome()


def test_logical_axis_rules_are_the_same():
    names = {"dp_resource": DP, "tpsp_resource": TP}
    with (
        mesh_of(2, 4),
        te.autocast(mesh_resource=te.MeshResource(**names)),
        theirs.autocast(mesh_resource=theirs.MeshResource(**names)),
    ):
        assert dict(te.flax.extend_logical_axis_rules([("a", DP)])) == dict(
            theirs.flax.extend_logical_axis_rules([("a", DP)])
        )
    constants = [name for name in vars(sharding) if name.endswith("_AXES")]
    assert [getattr(te.sharding, name) for name in constants] == [getattr(sharding, name) for name in constants]


LOW_RANK = {"enable_low_rank_adaptation": True, "low_rank_adaptation_dim": 3, "low_rank_adaptation_alpha": 5.0}
CASES = [
    *[("LayerNorm", norm, {}) for norm in NORMS[:3]],
    ("DenseGeneral", {"features": 24, **LOW_RANK}, {"collective_op": RS.forward}),
    ("LayerNormDenseGeneral", {"features": (4, 6), "use_bias": True, **LOW_RANK}, {"collective_op": AG.forward}),
    ("DenseGeneral", {"features": (4, 6)}, {"collective_op": AG.forward}),
    ("DenseGeneral", {"features": 24, "use_bias": False}, {"collective_op": RS.forward}),
    *[
        (
            "LayerNormDenseGeneral",
            {"features": 24, "depth_scaling": 3, "return_layernorm_output": True, **norm},
            {"collective_op": AG.forward},
        )
        for norm in NORMS
    ],
    *[
        (
            "LayerNormMLP",
            {"intermediate_dim": 48, "use_bias": True, "activations": activations, **norm},
            {"collective_gemm": True},
        )
        for activations in ACTIVATIONS
        for norm in (NORMS if activations == ("gelu",) else NORMS[:2])
    ],
]


@pytest.mark.parametrize(("name", "options", "collective"), CASES)
def test_a_te_checkpoint_gives_the_same_outputs_and_gradients(name, options, collective):
    original, ours = getattr(theirs.flax, name)(**options), getattr(te.flax, name)(**options, **collective)
    x, key = jnp.asarray(normal(0, (4, 8, 32))), jax.random.key(0)
    variables, own = original.init(key, x), ours.init(key, x)
    assert jax.tree.structure(own) == jax.tree.structure(variables)
    jax.tree.map(np.testing.assert_array_equal, own, variables)
    variables = jax.tree.map(lambda a: a + normal(a.size, a.shape, scale=0.4), nn.unbox(variables))

    def results(layer):
        def apply(variables, x):
            return (
                jnp.concatenate([each.reshape(4, 8, -1) for each in jax.tree.leaves(layer.apply(variables, x))], -1)
                / 100
            )

        return jax.jit(step_of(apply))(variables, x)

    expected = results(original)
    with jax.set_mesh(mesh_of(2, 2)):
        jax.tree.map(lambda a, b: assert_close(a, b, 2e-5), results(ours), expected)


def test_recipes_and_scaling_modes_answer_as_tes_do():
    from transformer_engine.common import recipe
    from transformer_engine.jax.quantize import ScalingMode

    def answers(value, names):
        return {name: answer() if callable(answer := getattr(value, name)) else answer for name in names}

    of_recipes = [name for name, member in vars(recipe.Recipe).items() if isinstance(member, classmethod)]
    of_modes = [name for name in vars(ScalingMode) if name.startswith("is_")]
    assert min(len(of_recipes), len(of_modes)) >= 6
    for name in ("DelayedScaling", "Float8CurrentScaling", "MXFP8BlockScaling"):
        assert answers(getattr(te.recipe, name)(), of_recipes) == answers(getattr(recipe, name)(), of_recipes)
    for mode in te.ScalingMode:
        assert answers(mode, of_modes) == answers(ScalingMode[mode.name], of_modes)
