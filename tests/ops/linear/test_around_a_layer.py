"""What works around a plain `dot_general` works around ours."""

import json
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import AG, DP, LAST, NONE, OP_SETS, RS, TP, assert_close, collectives_in, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.ops.linear.elementwise import is_elementwise

X, KERNEL, DIMS = normal(0, (4, 16, 32)), normal(1, (32, 64), scale=0.2), (((2,), (0,)), ((), ()))
pytestmark = pytest.mark.every_jax
GATHER = te.collective_dot_general(AG.forward)
each_op = pytest.mark.parametrize("op_set", [NONE, *OP_SETS.values()], ids=["none", *OP_SETS])


def mlp(x, up, down, gamma, bias, op_sets=(AG, RS), **options):
    return te.layernorm_mlp(x, gamma, None, [up, down], [None, bias], "rmsnorm", collective_op_sets=op_sets, **options)


MLP_OPERANDS = X, KERNEL[:, None], KERNEL.T, normal(2, (32,)), normal(3, (32,))


def grads_of(layer, count):
    return jax.jit(jax.grad(lambda *args: jnp.sin(layer(*args)).sum(), range(count)))


@each_op
def test_a_precision_that_is_set_inside_the_loss_holds_in_both_passes(op_set):
    def layer(x, kernel):
        with jax.default_matmul_precision("BF16_BF16_F32_X3"):
            return te.dense(x, kernel, None, LAST, collective_op_set=op_set)

    with jax.set_mesh(mesh_of(2, 2)):
        text = grads_of(layer, 2).lower(X, KERNEL).as_text()
    gemms = re.findall(r"dot_general.*contracting_dims = \[\d.*", text)
    assert len(gemms) >= 3
    assert all("num_primitive_operations = 3" in each for each in gemms)


@pytest.mark.parametrize("op_sets", [(NONE, NONE), (AG, RS)], ids=["off", "on"])
def test_reduced_parameters_get_unreduced_gradients_and_no_sum_over_dp(op_sets):
    expected, mesh = grads_of(lambda *args: mlp(*args, (NONE, NONE)), 5)(*MLP_OPERANDS), mesh_of(2, 4, explicit=True)
    with jax.set_mesh(mesh):
        specs = [(None, None, TP), (TP, None), (None,), (None,)]
        x, step = place(X, mesh, [DP, TP]), grads_of(lambda *args: mlp(*args, op_sets), 5)
        tagged = [jax.reshard(a, jax.P(*spec, reduced={DP})) for a, spec in zip(MLP_OPERANDS[1:], specs, strict=True)]
        grads = step(x, *tagged)
        assert not [each for each in te.explain(step, x, *tagged).collectives if DP in each.axes]
        assert [each.sharding.spec.unreduced for each in grads[1:]] == [{DP}] * 4
        for actual, wanted in zip(grads, expected, strict=True):
            assert_close(jax.reshard(actual, jax.P()), wanted, 1e-4)


@pytest.mark.parametrize("op_set", [NONE, AG], ids=["off", "on"])
def test_reduced_weights_in_fp8(op_set):
    def step(op_set):
        fp8 = te.QuantizerFactory.create_set(fp8_recipe=te.recipe.Float8CurrentScaling())
        return grads_of(lambda x, k: te.dense(x, k, None, LAST, collective_op_set=op_set, quantizer_set=fp8), 2)

    expected, mesh = step(NONE)(X, KERNEL)[1], mesh_of(2, 2, explicit=True)
    with jax.set_mesh(mesh):
        grad = step(op_set)(place(X, mesh, [DP, TP]), jax.reshard(KERNEL, jax.P(None, TP, reduced={DP})))[1]
        assert grad.sharding.spec.unreduced == {DP}
        assert_close(jax.reshard(grad, jax.P()), expected, 1e-4)


def test_a_result_that_is_to_stay_unreduced_has_no_collective():
    mesh, scatter = mesh_of(2, 4, explicit=True), te.collective_dot_general(RS.forward)
    with jax.set_mesh(mesh):
        y = scatter(
            place(X, mesh, [DP, None, TP]), place(KERNEL, mesh, [TP]), DIMS, out_sharding=jax.P(DP, unreduced={TP})
        )
        assert y.sharding.spec.unreduced == {TP}
        assert_close(jax.reshard(y, jax.P()), X @ KERNEL, 1e-5)


@pytest.mark.parametrize("batch", [4, "b"])
def test_export(batch):
    mesh = mesh_of(2, 4)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 16, 32"), X.dtype)
    with jax.set_mesh(mesh), pytest.warns(match="symbolic") if batch == "b" else te.use_backend("ring"):
        layer = jax.jit(lambda x: GATHER(x, KERNEL, DIMS), in_shardings=jax.P())
        assert jax.eval_shape(layer, x).shape == (x.shape[0], 16, 64)
        exported = jax.export.export(layer)(x)
        assert_close(exported.call(place(X, mesh, [])), X @ KERNEL, 1e-5)
    assert ("collective_permute" in exported.mlir_module()) == (batch == 4)


def test_no_tokens():
    with jax.set_mesh(mesh_of(2, 4)):
        dx, d_kernel = grads_of(lambda x, kernel: GATHER(x, kernel, DIMS), 2)(X[:, :0], KERNEL)
    assert (dx.shape, bool(d_kernel.any())) == ((4, 0, 32), False)


class Linear(eqx.Module):
    weight: jax.Array
    einsum: object

    def __call__(self, x):
        return self.einsum("oi,...i->...o", self.weight, x)


def test_equinox_on_a_whole_batch_and_token_by_token():
    def grads(einsum, wrap=lambda layer: layer):
        loss = eqx.filter_checkpoint(lambda layer, x: jnp.sin(wrap(layer)(x)).sum())
        return eqx.filter_jit(eqx.filter_grad(loss))(Linear(jnp.asarray(KERNEL.T), einsum), X).weight

    expected, ours = grads(jnp.einsum), te.collective_einsum(AG.forward)
    with jax.set_mesh(mesh_of(2, 4)):
        with te.use_backend("ring"):
            assert_close(grads(ours), expected, 1e-4)
        with pytest.warns(UserWarning, match="vmap hides its tokens.*whole batch"):
            assert_close(grads(ours, lambda layer: jax.vmap(jax.vmap(layer))), expected, 1e-4)


NOT_ELEMENTWISE = {
    "mean": lambda h: h * jax.lax.rsqrt(jnp.mean(h**2, -1, keepdims=True)),
    "softmax": jax.nn.softmax,
    "over_tokens": lambda h: jnp.cumsum(h, 1),
    "flip": lambda h: h[..., ::-1],
    "reads_a_size": lambda h: h / h.shape[-1],
    "position": lambda h: h * jnp.arange(h.shape[-1]),
    "a_slope_for_each_feature": lambda h: h * np.linspace(0, 1, 64, dtype=np.float32),
}


def test_which_activations_can_run_on_a_shard():
    usual = [jax.nn.gelu, jax.nn.silu, jax.nn.relu, jax.nn.elu, jax.nn.softplus, lambda h: jnp.where(h > 0, h, 0) ** 2]
    assert all(map(is_elementwise, usual))
    assert not [name for name, function in NOT_ELEMENTWISE.items() if is_elementwise(function)]


@pytest.mark.parametrize("name", ["mean", "over_tokens", "reads_a_size"])
def test_an_activation_that_needs_the_whole_array_gets_it(name):
    def layer(op_sets):
        return grads_of(lambda *args: mlp(*args, op_sets, activation_type=(NOT_ELEMENTWISE[name],)) / 9, 5)

    expected = layer((NONE, NONE))(*MLP_OPERANDS)
    with jax.set_mesh(mesh_of(2, 2)), te.use_backend("ring"):
        for actual, wanted in zip(layer((AG, RS))(*MLP_OPERANDS), expected, strict=True):
            assert_close(actual, wanted, 1e-4)


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.usefixtures("ring")
def test_names_that_leave_the_sequence_whole_add_no_gather(explicit):
    names = {"dot_1_input_axes": (DP, None, None), "dot_2_input_axes": (DP, None, TP)}
    mesh = mesh_of(2, 4, explicit=explicit)
    specs = [DP, TP], [None, None, TP], [TP], [], []
    with jax.set_mesh(mesh):
        step = grads_of(lambda x, *rest: x + mlp(x, *rest, **names), 5)
        compiled = step.lower(*map(place, MLP_OPERANDS, [mesh] * 5, specs)).compile()
    assert collectives_in(compiled).keys() == {"collective-permute", "all-reduce"}


@each_op
def test_the_policy_for_our_gemms_saves_them_and_no_other_dot(op_set, capsys):
    def layer(x):
        return jnp.sin(jnp.sin(te.dense(x, KERNEL, None, LAST, collective_op_set=op_set)) @ KERNEL.T[:, :24]).sum()

    with jax.set_mesh(mesh_of(1, 2)):
        jax.ad_checkpoint.print_saved_residuals(
            jax.checkpoint(layer, policy=te.checkpoint_policies.te_gemms_saveable), X
        )
    saved = [line for line in capsys.readouterr().out.splitlines() if "argument" not in line and "constant" not in line]
    sizes = [np.prod(json.loads(re.search(r"\[[\d,]*\]", line)[0])) for line in saved]
    assert [size for size in sizes if size > KERNEL.size] == [4 * 16 * 64]


@pytest.mark.parametrize("name", ["all_gather", "reduce_scatter", "loss"])
def test_inside_a_shard_map_no_spec_must_name_a_tpsp_axis_of_size_1(name):
    def layer(x, kernel):
        if name == "loss":
            return te.linear_cross_entropy(x, kernel, jnp.zeros(x.shape[:2], int))
        return te.gemm(x, kernel, collective_op=te.CollectiveOp(name))

    def step(layer):
        loss = jax.value_and_grad(lambda *operands: jnp.sin(layer(*operands)).sum(), (0, 1))
        return jax.jit(loss)(normal(0, (4, 8, 16)), normal(1, (16, 16), scale=0.2))

    with jax.set_mesh(mesh_of(2, 1)):
        expected = step(layer)
        actual = step(jax.shard_map(layer, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")))
    jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-5), actual, expected)
