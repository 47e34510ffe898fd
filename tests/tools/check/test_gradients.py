import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import AG, DP, LAST, NONE, TP, dense_layer, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.core.workload.fields import Field


def with_gradient(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, grad: (change(grad),))
    return identity


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_a_right_layer_passes_with_pytrees_and_arguments_that_have_no_gradient(explicit):
    def layer(op_set):
        def apply(params, x, lengths, name):
            y = te.dense(x, params["kernel"], params["bias"], LAST, collective_op_set=op_set)
            return {name: y, "lengths": lengths + 1}

        return apply

    mesh = mesh_of(2, 4, explicit=explicit)
    params = dense_layer(AG, dtype="bfloat16").placed(mesh)
    x = params.pop("x")
    with jax.set_mesh(mesh):
        errors = te.check_gradients(layer(AG), layer(NONE), params, x, np.arange(4), "y")
    assert errors.keys() == {"output['y']", "output['lengths']", "d_params['kernel']", "d_params['bias']", "d_x"}
    assert max(errors.values()) < 2e-2


@pytest.mark.parametrize(
    "change",
    [jnp.zeros_like, jnp.negative, jnp.flip, lambda g: g.at[3, 7].set(jnp.nan), lambda g: g.at[3, 7].add(1e-9)],
    ids=["zero", "negated", "reversed", "nan", "one_entry"],
)
def test_a_wrong_gradient_fails_however_small_its_scale(change):
    with pytest.raises(AssertionError, match="d_x of fn differs from the reference"):
        te.check_gradients(
            lambda x: 1e-9 * with_gradient(change)(x), lambda x: 1e-9 * x, normal(0, (64, 256), "bfloat16")
        )


def test_a_wrong_shard_fails_although_the_others_dwarf_it():
    mesh, scale = mesh_of(1, 4), np.repeat([1, 1, 1e-4, 1], 32).astype(jnp.bfloat16)
    x = place(normal(0, (128,), "bfloat16") * scale, mesh, [TP])
    with jax.set_mesh(mesh), pytest.raises(AssertionError, match=r"output .* shard \[64:96\]"):
        te.check_gradients(lambda x: jnp.where(scale < 1, 0, x), lambda x: x, x)


def test_one_wrong_replica_fails():
    def skewed(x):
        body = lambda x: x * (1 + (jax.lax.axis_index(DP) == 1))  # noqa: E731
        return jax.shard_map(body, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(x)

    with jax.set_mesh(mesh_of(2, 1)), pytest.raises(AssertionError, match=r"output .* device 1"):
        te.check_gradients(skewed, lambda x: x, normal(0, (32,)))


def test_nan_on_both_sides_fails():
    with pytest.raises(AssertionError, match="NaN"):
        te.check_gradients(jnp.log, jnp.log, normal(0, (32,)))


def test_any_part_of_a_field_agrees_with_the_whole_and_looks_random():
    field = Field("x", (3, 200, 300), (None,) * 3, np.float32, seed=0, deviation=2, mean=1)
    whole, positions = field.take(), np.array([0, 7, 199])
    np.testing.assert_array_equal(field.take((slice(1, 3), positions, slice(50, 90))), whole[1:3, positions, 50:90])
    assert (whole.mean(), whole.std()) == pytest.approx((1, 2), abs=0.02)
    assert np.abs(np.corrcoef(whole.reshape(600, 300)) - np.eye(600)).max() < 0.35
