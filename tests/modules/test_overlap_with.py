"""`LayerNormMLP.overlap_with` moves transfers and changes no value."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layers import DP, TP, assert_close, mesh_of, normal, place

import te_cgemm as te

BATCH = (DP, "fsdp")
OPTIONS = {
    "activations": ("silu", "linear"),
    "kernel_axes_1": ("fsdp", None, TP),
    "kernel_axes_2": (TP, "fsdp"),
    "collective_gemm": True,
}
X = normal(0, (4, 16, 24))


class Block(nn.Module):
    overlaps: bool
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, _=None):
        mlp = te.flax.LayerNormMLP(40, intermediate_dropout_rate=self.dropout, **OPTIONS)
        mixed, mlp = mlp.overlap_with(jnp.sin, x) if self.overlaps else (jnp.sin(x), mlp)
        return x + mlp(x + mixed)[0], None


def stack(overlaps, remat=False, **options):
    axes = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: None}}
    rngs = {"params": True, "dropout": True}
    return nn.scan(nn.remat(Block) if remat else Block, split_rngs=rngs, length=2, **axes)(overlaps, **options)


def placed(model, mesh):
    variables = jax.jit(model.init)(jax.random.key(0), X, None)
    specs = nn.logical_to_mesh(nn.get_partition_spec(variables), [(axis, axis) for axis in mesh.axis_names])
    return jax.tree.map(lambda a, spec: place(a, mesh, spec), nn.unbox(variables), specs), place(X, mesh, [BATCH, TP])


def loss_of(model):
    return lambda variables, x: jnp.sin(model.apply(variables, x, None, rngs=jax.random.key(1))[0]).sum()


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-5), actual, expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("explicit", "fsdp", "options"),
    [(False, 2, {}), (True, 2, {"remat": True}), (False, 2, {"dropout": 0.25}), (False, 1, {})],
    ids=["auto", "explicit_with_remat", "dropout", "no_fsdp"],
)
def test_the_loss_and_all_gradients_stay_the_same(explicit, fsdp, options):
    mesh = mesh_of(2, 2, fsdp=fsdp, explicit=explicit)
    operands = placed(stack(True, **options), mesh)
    with jax.set_mesh(mesh), te.use_backend("pipeline"):
        ours, usual = (jax.jit(jax.value_and_grad(loss_of(stack(each, **options)), (0, 1))) for each in (True, False))
        assert_same(ours(*operands), usual(*operands))


def test_a_hessian_vector_product_sees_the_gathered_kernels():
    mesh = mesh_of(1, 2, fsdp=2)
    variables, x = placed(Block(True), mesh)

    def product(overlaps):
        gradient = jax.grad(lambda variables: loss_of(Block(overlaps))(variables, x))
        return jax.jit(lambda variables: jax.jvp(gradient, (variables,), (variables,))[1])(variables)

    with jax.set_mesh(mesh):
        assert_same(product(True), product(False))


def test_the_backward_pass_keeps_no_gathered_kernel_and_no_inner_activation():
    mesh = mesh_of(1, 2, fsdp=4)
    variables, x = placed(Block(True), mesh)
    with jax.set_mesh(mesh):
        pull_back = jax.jit(lambda *args: jax.vjp(loss_of(Block(True)), *args)[1])(variables, x)
    saved = sorted(leaf.addressable_data(0).size * mesh.size for leaf in jax.tree.leaves(pull_back))
    stacked, kernels = 4 * 16 * 2 * 40, 3 * 24 * 40
    assert sum(size for size in saved if size != X.size and size > 24 * mesh.size) == stacked + kernels


def test_the_nnx_layer_and_a_change_of_dtype():
    with jax.set_mesh(mesh_of(1, 2, fsdp=2)):
        layer, x = te.nnx.LayerNormMLP(24, 40, rngs=nnx.Rngs(0), **OPTIONS), jnp.asarray(X)

        def overlapped(layer, dtype=jnp.float32):
            mixed, mlp = layer.overlap_with(jnp.sin, x.astype(dtype))
            return jnp.sin(mlp(mixed.astype(jnp.float32))[0]).sum()

        usual = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(jnp.sin(x))[0]).sum()))
        assert_same(nnx.jit(nnx.grad(overlapped))(layer), usual(layer))
        with pytest.raises(TypeError, match=r"x of bfloat16 .* input of float32\. Cast"):
            nnx.jit(overlapped, static_argnums=1)(layer, jnp.bfloat16)
