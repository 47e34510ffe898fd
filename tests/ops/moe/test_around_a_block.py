"""The block in Flax, on named meshes, and under JAX's transformations."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import print_saved_residuals
from layers import collectives_in, place
from mixtures import SMALL, assert_right, assert_same, favouring, mesh_with, operands, plain, step_of

import te_cgemm as te

P, sweep = jax.P, pytest.mark.sweep
pytestmark = pytest.mark.every_jax
BLOCK = SMALL | {"intermediate_size": 24, "use_ffn_bias": True, "aux_loss_coeff": 5.0}
RULES = (("embed", "fsdp"), ("mlp", "tensor_sequence"))


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        def layer(_, x, __):
            y, aux_loss, _ = te.flax.MoEBlock(**BLOCK, name="moe", bias_init=nn.initializers.normal())(x)
            return x + y, aux_loss

        scan = nn.scan(
            nn.remat(layer),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: None},
        )
        return scan(self, x, None)


@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=sweep)])
def test_linen_under_scan_and_remat_with_weights_split_over_fsdp_ep_and_tp(explicit):
    x, mesh = operands((4, 12))["x"], mesh_with(fsdp=2, ep=2, tpsp=2, explicit=explicit)
    boxed = jax.jit(Stack().init)(jax.random.key(0), x)
    params = jax.device_get(nn.unbox(boxed)["params"]["moe"])

    def ours(x, **params):
        y, aux_losses = Stack().apply({"params": {"moe": params}}, x)
        return y, aux_losses.sum(), None

    def theirs(x, **params):
        total = 0
        for i in range(2):
            y, aux_loss, _ = plain(x, **{name: each[i] for name, each in params.items()}, **BLOCK)
            x, total = x + y, total + aux_loss
        return x, total, None

    with jax.set_mesh(mesh):
        rules = te.flax.extend_logical_axis_rules(RULES)
        specs = nn.logical_to_mesh(nn.get_partition_spec(boxed), rules)["params"]["moe"]
        assert specs["wi"] == P(None, "expert", "fsdp", "tensor_sequence")
        placed = {name: place(each, mesh, specs[name]) for name, each in params.items()}
        with nn.logical_axis_rules(rules):
            found, _ = step_of(ours)({"x": place(x, mesh, (("fsdp", "expert"), "tensor_sequence")), **placed})
    assert_same(found, step_of(theirs)({"x": x, **params})[0])


@sweep
def test_nnx_has_the_same_tree_and_result_and_is_born_sharded():
    from flax import nnx

    x, options = operands()["x"].astype(jnp.bfloat16), BLOCK | {"score_function": "sigmoid", "dtype": jnp.bfloat16}
    options |= {"use_expert_routing_bias": True}
    with jax.set_mesh(mesh_with(dp=2, ep=4)):
        block, twin = te.nnx.MoEBlock(16, rngs=nnx.Rngs(0), **options), te.flax.MoEBlock(**options)
        params = nnx.to_pure_dict(nnx.state(block, nnx.Param))
        types = nn.unbox(jax.eval_shape(twin.init, jax.random.key(0), x))["params"]
        assert {n: (each.shape, each.dtype) for n, each in params.items()} == {
            n: (each.shape, each.dtype) for n, each in types.items()
        }
        assert (params["wi"].sharding.shard_shape((8, 16, 48)), params["expert_bias"].dtype) == ((2, 16, 48), "float32")
        jax.tree.map(np.testing.assert_array_equal, block(x), twin.apply({"params": params}, x))


@sweep
def test_the_block_follows_autocast_and_its_own_recipe():
    x, recipe = operands()["x"], te.recipe.Float8CurrentScaling()
    (y, *_), variables = te.flax.MoEBlock(**BLOCK).init_with_output(jax.random.key(0), x)
    own = te.flax.MoEBlock(**BLOCK, quantization_recipe=recipe).apply(variables, x)[0]
    with te.autocast(True, recipe):
        np.testing.assert_array_equal(te.flax.MoEBlock(**BLOCK).apply(variables, x)[0], own)
    assert 1e-3 < abs(own - y).max() / abs(y).max() < 0.15


@sweep
@pytest.mark.parametrize(
    "resource",
    [
        {"ep_resource": ("b", "a"), "dp_resource": "c"},
        {"ep_resource": ("a", "c"), "tpsp_resource": "c", "fsdp_resource": "b"},
        {"ep_resource": "b", "fsdp_resource": ("a", "b"), "tp_resource": "c"},
        {"ep_resource": "c", "cp_resource": "a", "pp_resource": "b"},
    ],
    ids=["against_the_meshs_order", "tp_folded_into_ep", "ep_inside_fsdp", "with_cp_and_pp"],
)
@pytest.mark.sample(2)
def test_a_mesh_resource_names_the_axes(resource):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("a", "b", "c"))
    assert_right(operands(biases=True), mesh, mesh_resource=te.MeshResource(**resource), aux_loss_coeff=9.0)


@sweep
@pytest.mark.parametrize("checked", [True, False])
@pytest.mark.parametrize("axes", [("data",), ("data", "fsdp", "expert", "tensor_sequence")], ids=["dp", "all"])
@pytest.mark.sample(2)
def test_inside_a_shard_map(axes, checked):
    given, experts = operands(biases=True), P("expert") if "expert" in axes else P()
    tokens = P(tuple(axis for axis in axes if axis in ("data", "expert")))
    specs = {name: tokens if name == "x" else P() if name == "gate_kernel" else experts for name in given}

    def wrap(block):
        options = {
            "in_specs": (specs,),
            "out_specs": (tokens, P(), P(axes)),
            "axis_names": set(axes),
            "check_vma": checked,
        }

        def inside(given):
            y, aux_loss, received = block(**given)
            return jax.lax.pmean(y, tuple(set(axes) - {"data", "expert"})), aux_loss, received

        return lambda **given: jax.shard_map(inside, **options)(given)

    assert_right(given, mesh_with(dp=2, ep=4), wrap, aux_loss_coeff=9.0)


@sweep
@pytest.mark.filterwarnings("ignore:moe repeats all its work")
@pytest.mark.parametrize("axis", [None, "stage"])
def test_under_a_vmap_whose_members_need_different_numbers_of_rounds(axis):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("stage", "expert"))
    both = jax.tree.map(lambda *each: np.stack(each), operands(), favouring(operands(), 0, 1))

    def stages(block, axis, **given):
        y, aux_losses, _ = jax.vmap(lambda one: block(**one, **SMALL, aux_loss_coeff=9.0), spmd_axis_name=axis)(given)
        return y, aux_losses.sum(), None

    with jax.set_mesh(mesh):
        found, _ = step_of(partial(stages, te.moe, axis))(both)
    assert_same(found, step_of(partial(stages, plain, None))(both)[0])


@sweep
def test_remat_saves_the_named_pieces_with_their_routing_and_then_sends_no_token_twice(capsys):
    names = {"dispatch_checkpoint_name": "sent", "wi_0_checkpoint_name": "up"}
    given, mesh, counts = operands(), mesh_with(ep=4), []
    for saved in ((), ("sent", "up")):
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        remat = partial(jax.checkpoint, policy=policy)
        assert_right(given, mesh, remat, **names)
        with jax.set_mesh(mesh):
            block = remat(lambda **given: te.moe(**given, **SMALL, **names))
            print_saved_residuals(lambda given, block=block: block(**given)[0], given)
            assert ("i32[" in capsys.readouterr().out) == bool(saved)
            compiled = step_of(block).lower(given).compile()
        counts.append(collectives_in(compiled, lambda name: "rematted" in name and "forward" in name)["all-to-all"])
    assert counts[0] > counts[1] == 0


def test_a_forgotten_mesh_or_role_is_never_passed_over_in_silence():
    block, x = te.flax.MoEBlock(**BLOCK, mesh_resource=te.MeshResource(ep_resource="a")), operands()["x"]
    variables = jax.eval_shape(block.init, jax.random.key(0), x)
    with pytest.raises(ValueError, match="needs a mesh"):
        jax.eval_shape(block.apply, variables, x)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))
    with (
        jax.set_mesh(mesh),
        pytest.warns(UserWarning, match=r"repeats all its work on each device of the axes \('b',\)"),
    ):
        jax.eval_shape(block.apply, variables, x)


@sweep
def test_in_float64_with_no_implicit_broadcast():
    given = operands(biases=True, dtype="float64")
    with (
        jax.enable_x64(),
        jax.numpy_rank_promotion("raise"),
        jax.set_mesh(mesh_with(dp=2, ep=4)),
        te.use_backend("xla"),
    ):
        found, _ = step_of(partial(te.moe, **SMALL, aux_loss_coeff=9.0, recv_capacity_per_rank=999))(given)
    with jax.enable_x64():
        assert found["wi"].dtype == "float64"
        assert_same(found, step_of(partial(plain, **SMALL, aux_loss_coeff=9.0))(given)[0])


def test_the_batchs_logical_axis_includes_ep_but_a_rule_without_it_still_holds():
    with jax.set_mesh(mesh_with(dp=2, ep=4)):
        assert dict(te.flax.extend_logical_axis_rules(()))[te.sharding.BATCH_AXES] == ("data", "fsdp", "expert")
        own = (te.sharding.BATCH_AXES, ("data", "fsdp")), ("exp", None)
        assert te.flax.extend_logical_axis_rules(own)[:2] == own
    with pytest.raises(ValueError, match=r"as dp \* ep x tpsp"):
        te.make_mesh(ep=3)
