"""`collective_dot_general` and `share_gather` in stock Flax layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from layers import AG, DP, LAST, RS, TP, assert_close, collectives_in, mesh_of, normal, place, ring_permutes
from models import OURS_ONLY, assert_same_step

import te_cgemm as te

GATHER, SCATTER = te.collective_dot_general(AG.forward), te.collective_dot_general(RS.forward)
DIMS = (((2,), (0,)), ((), ()))


class Mlp(nn.Module):
    hooks: tuple = (None, None)

    @nn.compact
    def __call__(self, x):
        def init(*axes):
            return nn.with_logical_partitioning(nn.initializers.lecun_normal(), axes)

        gate, up = (
            nn.Dense(64, kernel_init=init(None, TP), use_bias=False, dot_general=self.hooks[0]) for _ in range(2)
        )
        gate, up = te.share_gather(x, gate, up)
        return nn.DenseGeneral(32, kernel_init=init(TP, None), dot_general=self.hooks[1])(nn.silu(gate) * up)


def test_init_needs_no_mesh_and_gives_the_same_parameters_and_metadata():
    stock, hooked = (
        Mlp(hooks).init(jax.random.key(0), jnp.ones((1, 1, 32))) for hooks in [(None, None), (GATHER, SCATTER)]
    )
    assert jax.tree.structure(stock) == jax.tree.structure(hooked)
    jax.tree.map(np.testing.assert_array_equal, stock, hooked)


@pytest.mark.usefixtures("ring")
def test_gate_and_up_share_one_gather():
    mesh, x = mesh_of(2, 4), normal(0, (4, 16, 32))
    variables = jax.jit(Mlp().init)(jax.random.key(0), x)
    params = jax.tree.map(lambda a, spec: place(a, mesh, spec), nn.unbox(variables), nn.get_partition_spec(variables))
    found = assert_same_step(Mlp((GATHER, SCATTER)).apply, Mlp().apply, mesh, params, place(x, mesh, [DP, TP]))
    assert found.keys() == OURS_ONLY
    assert found["collective-permute"] in ring_permutes(4, 5, regathers=True)


@pytest.mark.usefixtures("ring")
def test_the_projections_of_attention():
    mesh, x = mesh_of(2, 4), normal(0, (4, 16, 32))
    stock = nn.MultiHeadDotProductAttention(8, qkv_features=64, use_bias=False)
    hooked = stock.clone(qkv_dot_general=GATHER, out_dot_general=SCATTER)
    params = jax.jit(hooked.init)(jax.random.key(0), x)["params"]
    params = {
        name: {"kernel": place(each["kernel"], mesh, [TP] if name == "out" else [None, TP])}
        for name, each in params.items()
    }
    assert (
        assert_same_step(hooked.apply, stock.apply, mesh, {"params": params}, place(x, mesh, [DP, TP])).keys()
        == OURS_ONLY
    )


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.usefixtures("ring")
def test_nnx_linear_and_linear_general(explicit):
    def model(up, down):
        rngs = nnx.Rngs(0)
        return nnx.split(
            nnx.Sequential(
                nnx.Linear(32, 48, use_bias=False, dot_general=up, rngs=rngs),
                nnx.Linear(48, 32, dot_general=down, rngs=rngs),
                nnx.LinearGeneral(32, (8, 6), use_bias=False, dot_general=up, rngs=rngs),
                nnx.LinearGeneral((8, 6), 32, axis=(-2, -1), dot_general=down, rngs=rngs),
            )
        )

    (hooked, state), (stock, _) = model(GATHER, SCATTER), model(jax.lax.dot_general, jax.lax.dot_general)
    mesh, x = (
        mesh_of(2, 4, explicit=explicit),
        place(normal(0, (4, 16, 32)), mesh_of(2, 4, explicit=explicit), [DP, TP]),
    )
    state = jax.tree.map(lambda a: place(a, mesh, []), state)
    found = assert_same_step(lambda s, x: nnx.merge(hooked, s)(x), lambda s, x: nnx.merge(stock, s)(x), mesh, state, x)
    assert found["collective-permute"] >= 8 * 3


@pytest.mark.parametrize("hook", [GATHER, SCATTER], ids=["all_gather", "reduce_scatter"])
def test_precision_element_type_and_out_sharding(hook):
    x, kernel = normal(0, (4, 16, 32), "bfloat16"), normal(1, (32, 48), "bfloat16")

    def call(x, kernel):
        return hook(x, kernel, DIMS, "highest", jnp.float32, out_sharding=P(None, DP, None))

    with jax.set_mesh(mesh_of(2, 4, explicit=True)):
        y, (dx, _) = call(x, kernel), jax.grad(lambda *args: call(*args).sum(), (0, 1))(x, kernel)
        dots = [line for line in jax.jit(call).lower(x, kernel).as_text().splitlines() if "dot_general" in line]
    assert (y.dtype, dx.dtype, y.sharding.spec) == (jnp.float32, jnp.bfloat16, P(None, DP, None))
    assert_close(y, x.astype(np.float64) @ kernel.astype(np.float64), 1e-6)
    assert len(dots) > 1
    assert all("HIGHEST" in line for line in dots)


def test_sharded_input_without_a_mesh_is_no_silent_fallback():
    with pytest.raises(ValueError, match="needs a mesh"):
        GATHER(place(normal(0, (4, 16, 32)), mesh_of(2, 4), [DP, TP]), normal(1, (32, 48)), DIMS)


def test_share_gather_refuses_a_layer_that_changes_its_input():
    def layer(x):
        return te.dense(x, normal(1, (32, 48)), None, LAST, collective_op_set=AG)

    with jax.set_mesh(mesh_of(2, 4)), pytest.raises(ValueError, match="x itself"):
        te.share_gather(normal(0, (4, 16, 32)), layer, lambda x: layer(2 * x))


@pytest.mark.parametrize("repeats", [1, 2], ids=["split_inside_heads", "heads_repeated"])
@pytest.mark.usefixtures("ring")
def test_grouped_query_attention_with_fewer_kv_heads_than_devices(repeats):
    def attention(op_set):
        def apply(kernels, x):
            def projection(kernel):
                return lambda x: te.dense(x, kernel, None, LAST, kernel_axes=(None, TP, None), collective_op_set=op_set)

            q, k, v = kernels
            k, v = (jnp.repeat(kernel, repeats, axis=1) for kernel in (k, v))
            return jax.nn.dot_product_attention(*te.share_gather(x, *map(projection, (q, k, v))))

        return apply

    mesh = mesh_of(2, 4)
    kernels = [place(normal(i, (32, heads, 8), scale=0.2), mesh, [None, TP]) for i, heads in enumerate((8, 2, 2))]
    x = place(normal(3, (4, 16, 32)), mesh, [DP, TP])
    found = assert_same_step(attention(AG), attention(te.noop_collective_op_set), mesh, kernels, x)
    if repeats == 2:
        assert found["collective-permute"] in ring_permutes(4, 3, regathers=True)
        with jax.set_mesh(mesh):
            assert collectives_in(jax.jit(attention(AG)).lower(kernels, x).compile()) == {"collective-permute": 3}


def test_stock_layers_with_two_kv_heads_and_no_hint():
    class Attention(nn.Module):
        hook: object = None

        @nn.compact
        def __call__(self, x):
            return jax.nn.dot_product_attention(*(nn.DenseGeneral((n, 8), dot_general=self.hook)(x) for n in (8, 2, 2)))

    mesh, x = mesh_of(2, 4), normal(0, (4, 16, 64))
    variables = jax.jit(Attention().init)(jax.random.key(0), x)
    stock, hooked = (
        jax.grad(lambda v, hook=hook: jnp.sum(jnp.sin(Attention(hook).apply(v, x)))) for hook in (None, GATHER)
    )
    expected = jax.jit(stock)(variables)["params"]
    with jax.set_mesh(mesh):
        actual = jax.jit(hooked)(variables)["params"]
    for name in expected:
        assert_close(actual[name]["kernel"], expected[name]["kernel"], 1e-4, name)
