"""Our Linen and NNX layers in whole models."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax._src.ad_checkpoint import saved_residuals
from jax.sharding import Mesh
from layers import AG, DP, RS, TP, assert_close, mesh_of, normal, place, ring_permutes
from models import OURS_ONLY, assert_same_step

import te_cgemm as te

NONE = te.CollectiveOp.NONE
RULES = (("batch", DP), ("seq", TP), ("heads", TP), ("mlp", TP), ("embed", None))
TOKENS = ("batch", "seq", None)
X = normal(0, (4, 16, 32))


class Block(nn.Module):
    collective: bool

    @nn.compact
    def __call__(self, x, _=None):
        gather, scatter = (AG.forward, RS.forward) if self.collective else (NONE, NONE)
        shared = {"use_bias": True, "bias_init": nn.initializers.normal()}
        axes = {"kernel_axes": ("embed", "heads", None), "bias_axes": ("heads", None), "dot_input_axes": TOKENS}
        heads, _ = te.flax.LayerNormDenseGeneral((4, 6), collective_op=gather, **axes, **shared)(x)
        out = te.flax.DenseGeneral(
            32, axis=(-2, -1), kernel_axes=("heads", None, "embed"), collective_op=scatter, **shared
        )
        x += out(jax.nn.dot_product_attention(heads, heads, heads))
        gated = {"activations": ("silu", "linear"), "dot_1_input_axes": TOKENS, "bias_axes_2": (None,)}
        return x + te.flax.LayerNormMLP(48, collective_gemm=self.collective, **gated, **shared)(x)[0], None


class Stack(nn.Module):
    collective: bool = True
    scanned: bool = False

    @nn.compact
    def __call__(self, x):
        if self.scanned:
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
            return nn.scan(Block, metadata_params={nn.PARTITION_NAME: None}, **options)(self.collective)(x, None)[0]
        return Block(self.collective)(Block(self.collective)(x)[0])[0]


@functools.cache
def initial(model):
    return jax.jit(model.init)(jax.random.key(0), X[:1, :1])


def placed(model, mesh, rules):
    variables = initial(model)
    specs = nn.logical_to_mesh(nn.get_partition_spec(variables), rules)
    x = place(X, mesh, nn.logical_to_mesh_axes(TOKENS, rules))
    return jax.tree.map(lambda array, spec: place(array, mesh, spec), nn.unbox(variables), specs), x


def compare(model, mesh, rules=RULES):
    operands = placed(model, mesh, rules)
    with nn.logical_axis_rules(rules):
        return assert_same_step(model.apply, model.clone(collective=False).apply, mesh, *operands)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("scanned", "explicit"), [(False, False), (True, False), (True, True)], ids=["unrolled", "scanned", "explicit"]
)
@pytest.mark.usefixtures("ring")
def test_several_layers(scanned, explicit):
    found = compare(Stack(scanned=scanned), mesh_of(2, 2, explicit=explicit))
    assert found.keys() == OURS_ONLY
    assert found["collective-permute"] in ({10} if scanned else {16, 20})


@pytest.mark.usefixtures("ring")
def test_own_rules_with_tuples_on_a_mesh_with_more_axes():
    mesh = Mesh(np.array(jax.devices()).reshape(1, 2, 2, 2), ("stage", "expert", "replica", "model"))
    rules = (("batch", ("replica", "expert")), ("seq", "model"), ("heads", "model"), ("mlp", "model"), ("embed", None))
    model = Stack(scanned=True)
    operands = placed(model, mesh, rules)
    resource = te.MeshResource(dp_resource=("replica", "expert"), tpsp_resource="model")
    with nn.logical_axis_rules(rules), te.autocast(mesh_resource=resource):
        assert assert_same_step(model.apply, Stack(False, True).apply, mesh, *operands).keys() == OURS_ONLY


@pytest.mark.usefixtures("ring")
def test_fsdp_moves_weights_and_never_activations():
    rules = (("batch", (DP, "fsdp")), ("embed", "fsdp"), *RULES[1:4])
    found = compare(Stack(scanned=True), mesh_of(2, 2, fsdp=2), rules)
    # Four kernels, gathered in both passes, and the norms' four vectors.
    assert (found["collective-permute"], found["reduce-scatter"], found["all-to-all"]) == (10, 4, 0)
    assert found["all-gather"] <= 2 * 4 + 2 * 4


def test_evaluation_at_several_sequence_lengths():
    mesh, model = mesh_of(2, 2), Stack(scanned=True)
    params, _ = placed(model, mesh, RULES)
    for length in (1, 5, 16):
        expected = jax.jit(Stack(False, True).apply)(jax.tree.map(np.asarray, params), X[:, :length])
        with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
            assert_close(jax.jit(model.apply)(params, X[:, :length]), expected, 1e-5)


def test_a_checkpoint_restores_at_another_tp_size_and_without_collectives(tmp_path):
    model, outputs = Stack(scanned=True), []
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", placed(model, mesh_of(1, 4), RULES)[0])
        checkpointer.wait_until_finished()
        for mesh, collective in ((mesh_of(1, 4), True), (mesh_of(2, 2), True), (mesh_of(1, 1), False)):
            template, x = placed(model, mesh, RULES)
            params = checkpointer.restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, template))
            with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
                outputs.append(jax.jit(Stack(collective, True).apply)(params, x))
    assert_close(outputs[1], outputs[0], 1e-5)
    assert_close(outputs[2], outputs[0], 1e-5)


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    "policy",
    [POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable, POLICIES.save_only_these_names("ffn1", "ffn2")],
    ids=["dots", "dots_with_no_batch_dims", "names"],
)
@pytest.mark.usefixtures("ring")
def test_remat_saves_what_it_saves_without_collectives_and_repeats_no_transfer(policy):
    def rematted(collective):
        layer = te.flax.LayerNormMLP(48, collective_gemm=collective)
        return jax.checkpoint(lambda params, x: jnp.sin(layer.apply(params, x)[0]), policy=policy)

    def saved_entries(collective):
        return sum(aval.size for aval, _ in saved_residuals(rematted(collective), params, x))

    mesh = mesh_of(2, 4)
    params, x = placed(te.flax.LayerNormMLP(48), mesh, RULES)
    with jax.set_mesh(mesh):
        assert saved_entries(True) == saved_entries(False)
    assert assert_same_step(rematted(True), rematted(False), mesh, params, x)["collective-permute"] in ring_permutes(
        4, 5, True
    )


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("collective", [False, True])
def test_an_mlp_works_under_a_remat_that_saves_the_activations_input(collective, fp8):
    layer = te.flax.LayerNormMLP(48, collective_gemm=collective)
    mesh = mesh_of(2, 4)
    params, x = placed(te.flax.LayerNormMLP(48), mesh, RULES)

    def loss(params):
        return jnp.sin(layer.apply(params, x)[0]).sum()

    with jax.set_mesh(mesh), te.autocast(fp8, te.recipe.Float8CurrentScaling()):
        expected = jax.jit(jax.grad(loss))(params)
        actual = jax.jit(jax.grad(jax.checkpoint(loss, policy=POLICIES.everything_saveable)))(params)
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-5), actual, expected)


def test_dropout_drops_the_same_entries_with_collectives():
    def dropping(collective, deterministic=False):
        layer = te.flax.LayerNormMLP(48, intermediate_dropout_rate=0.5, collective_gemm=collective)
        return lambda params, x: layer.apply(params, x, deterministic, rngs={"dropout": jax.random.key(1)})[0]

    mesh = mesh_of(2, 2)
    params, x = placed(te.flax.LayerNormMLP(48), mesh, RULES)
    assert_same_step(dropping(True), dropping(False), mesh, params, x)
    assert not np.allclose(dropping(False)(params, x), dropping(False, deterministic=True)(params, x), atol=0.1)


@pytest.mark.parametrize(
    ("name", "size", "options", "collective"),
    [
        ("DenseGeneral", (4, 6), {"kernel_axes": ("embed", "heads", None)}, {"collective_op": AG.forward}),
        ("LayerNormDenseGeneral", 48, {"layernorm_type": "rmsnorm", "depth_scaling": 2}, {"collective_op": AG.forward}),
        ("LayerNormMLP", 48, {"use_bias": True, "intermediate_dropout_rate": 0.5}, {"collective_gemm": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("ring")
def test_nnx_layers_have_the_parameters_and_results_of_the_linen_ones(name, size, options, collective):
    mesh, twin = mesh_of(2, 2), getattr(te.flax, name)(size, **options)
    with jax.set_mesh(mesh), nn.logical_axis_rules(RULES):
        layer = getattr(te.nnx, name)(32, size, rngs=nnx.Rngs(0), **options, **collective)
    layer.eval()
    graph, params, rest = nnx.split(layer, nnx.Param, ...)
    extra = [True] * (name == "LayerNormMLP")
    initial = twin.init(jax.random.key(0), X, *extra)["params"]
    assert {key: box.value.shape for key, box in initial.items()} == {key: value.shape for key, value in params.items()}
    if name == "DenseGeneral":
        assert layer.kernel[...].sharding.spec[1] == TP

    def ours(params, x):
        return jax.tree.leaves(nnx.merge(graph, params, rest)(x))[0]

    def theirs(params, x):
        return jax.tree.leaves(twin.apply({"params": nnx.to_pure_dict(params)}, x, *extra))[0]

    params = jax.tree.map(lambda a: a if hasattr(a.sharding, "spec") else place(a, mesh, []), params)
    with nn.logical_axis_rules(RULES):
        assert assert_same_step(ours, theirs, mesh, params, place(X, mesh, [DP, TP]))["collective-permute"]


def test_an_option_that_we_lack_raises_by_name():
    option = {"quantization_checkpoint_name": "q"}
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        te.flax.LayerNormMLP(**option)
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        te.nnx.DenseGeneral(8, 8, rngs=nnx.Rngs(0), **option)
