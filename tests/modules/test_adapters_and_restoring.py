"""Low-rank adaptation, and NNX's way to begin a restore."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layers import DP, TP, assert_close, mesh_of, normal, place

import te_cgemm as te

X = normal(0, (4, 16, 32))


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_an_adapted_mlp_equals_one_whose_weights_hold_the_adapters(explicit):
    options = {"intermediate_dim": 64, "activations": ("silu", "linear")}
    low_rank = {"enable_low_rank_adaptation": True, "low_rank_adaptation_dim": 2, "low_rank_adaptation_alpha": 3}
    adapted, mesh = te.flax.LayerNormMLP(**options, **low_rank, collective_gemm=True), mesh_of(2, 4, explicit=explicit)
    shapes = nn.unbox(jax.eval_shape(adapted.init, jax.random.key(0), X))["params"]
    params = {name: normal(seed, each.shape, scale=0.2) for seed, (name, each) in enumerate(shapes.items())}

    def merged(variables, x):
        p = variables["params"]
        up = p["wi_kernel"] + 1.5 * jnp.einsum("har,arf->haf", p["wi_lora_a_kernel"], p["wi_lora_b_kernel"])
        down = p["wo_kernel"] + 1.5 * p["wo_lora_a_kernel"] @ p["wo_lora_b_kernel"]
        return te.flax.LayerNormMLP(**options).apply({"params": p | {"wi_kernel": up, "wo_kernel": down}}, x)

    def step(apply):
        return jax.jit(jax.value_and_grad(lambda p, x: jnp.sin(x + apply({"params": p}, x)[0]).sum(), (0, 1)))

    expected, specs = step(merged)(params, X), {"wi_kernel": [None, None, TP], "wo_kernel": [TP]}
    with jax.set_mesh(mesh):
        placed = (
            {name: place(each, mesh, specs.get(name, [])) for name, each in params.items()},
            place(X, mesh, [DP, TP]),
        )
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), step(adapted.apply)(*placed), expected)
        transfers = te.explain(step(adapted.apply), *placed).collectives
    # The adapters move only their thin values and their own gradients, never the layer's input.
    gathered_x = X.nbytes // 2 * 3 // 4
    assert max(each.bytes for each in transfers if not each.backend and each.kind != "all-reduce") < gathered_x / 2


@pytest.mark.parametrize("rules", [(), (("mlp", TP),)], ids=["no_rules", "some_rules"])
def test_nnx_eval_shape_gives_the_shapes_and_shardings_of_the_real_layers(rules):
    def make():
        names = {"kernel_axes": (te.sharding.W_NO_SHARD_AXES, te.sharding.W_TP_AXES), "rngs": nnx.Rngs(0)}
        mlp = te.nnx.LayerNormMLP(32, 64, rngs=nnx.Rngs(0))
        return nnx.Sequential(te.nnx.LayerNorm(32, rngs=nnx.Rngs(0)), te.nnx.DenseGeneral(32, 32, **names), mlp)

    with jax.set_mesh(mesh_of(2, 4)), nn.logical_axis_rules(rules):
        real, abstract = nnx.state(make()), nnx.state(nnx.eval_shape(make))
    assert jax.tree.structure(real) == jax.tree.structure(abstract)
    for ours, promised in zip(jax.tree.leaves(real), jax.tree.leaves(abstract), strict=True):
        assert ours.sharding.shard_shape(ours.shape) == promised.sharding.shard_shape(promised.shape)
    assert abstract["layers"][1]["kernel"].get_value().sharding.spec == jax.P(None, TP)
    assert nnx.get_partition_spec(real)["layers"][2]["wo_kernel"].get_value() == jax.P("mlp", "embed")
