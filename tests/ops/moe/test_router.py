"""The router's precision, range and gradient, and gpt-oss's activation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import assert_close, normal
from mixtures import SMALL, assert_right, mesh_with, operands, plain

import te_cgemm as te


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_float32_router_is_not_rounded(dtype):
    experts, hidden = 64, 128
    x, gate = normal(0, (1, 4096, hidden), dtype), normal(1, (hidden, experts), scale=hidden**-0.5)
    wi, wo = np.zeros((experts, hidden, 2), np.float32), np.zeros((experts, 1, hidden), np.float32)
    # Each expert returns its own one-hot row, so the output shows a token's choices.
    block = partial(
        te.moe, num_experts=experts, num_experts_per_tok=8, wo_bias=np.eye(experts, hidden, dtype="float32")
    )

    def best(gate):
        logits = x[0].astype(np.float64) @ gate.astype(np.float64)
        return logits >= np.sort(logits)[:, -8, None]

    assert (best(gate) != best(gate.astype(dtype))).any()
    np.testing.assert_array_equal(jax.jit(block)(x, gate, wi, wo)[0][0, :, :experts] > 0, best(gate))


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize("per_token", [1, 2])
def test_extreme_logits_give_finite_results_and_gradients(score, per_token):
    given = operands((1, 10))
    given["x"][..., 0] = [-1e30, -1e4, -200, -104, -88, -60, -45, -30, 200, 1e30]
    given["gate_kernel"][0], given["wi"][:, 0] = 1, 0
    options = {"score_function": score, "num_experts_per_tok": per_token, "use_pre_softmax": per_token == 1}

    def loss(given):
        y, aux_loss, _ = te.moe(**given, **SMALL | options, aux_loss_coeff=1.0)
        return 2**16 * (y.sum() + aux_loss)  # As under a loss scaler.

    value, grads = jax.jit(jax.value_and_grad(loss))(given)
    assert np.isfinite(value)
    assert np.isfinite(grads["x"]).all()
    assert np.isfinite(grads["gate_kernel"][1:]).all()


def test_a_router_that_cannot_learn_is_refused_only_in_training():
    given, options = operands(), SMALL | {"num_experts_per_tok": 1}

    def loss(given, freeze=lambda gate: gate):
        return te.moe(**given | {"gate_kernel": freeze(given["gate_kernel"])}, **options)[0].sum()

    with pytest.raises(ValueError, match=r"learn nothing.*use_pre_softmax=True.*stop_gradient"):
        jax.eval_shape(jax.grad(jax.checkpoint(loss)), given)
    value, grads = jax.jit(jax.value_and_grad(jax.checkpoint(partial(loss, freeze=jax.lax.stop_gradient))))(given)
    assert_close(value, plain(**given, **options)[0].sum(), 1e-4)
    assert grads["wi"].any()
    assert_right(given, num_experts_per_tok=1, use_pre_softmax=True)


def test_clamped_silu_is_the_activation_of_gpt_oss():
    given = operands(experts=1)
    given["x"] *= 8
    gate, up = np.split(given["x"] @ given["wi"][0], 2, -1)
    assert np.abs(up).max() > 7
    gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
    block = partial(te.moe, num_experts=1, num_experts_per_tok=1, activation_type="clamped_silu")
    assert_close(jax.jit(block)(**given)[0], gate * jax.nn.sigmoid(1.702 * gate) * (up + 1) @ given["wo"][0], 1e-5)


@pytest.mark.parametrize("sizes", [{"dp": 2, "ep": 4}, {"dp": 2, "tpsp": 2}], ids=["axes_of_size_1", "idle_tpsp"])
def test_inside_a_shard_map_whose_specs_name_only_the_axes_that_split_something(sizes):
    given, split = operands(), tuple(axis for axis in ("data", "expert") if axis == "data" or "ep" in sizes)
    tokens, experts = jax.P(split), jax.P(*split[1:])
    specs = {"x": tokens, "gate_kernel": jax.P(), "wi": experts, "wo": experts}

    def wrap(block):
        mapped = jax.shard_map(lambda given: block(**given), in_specs=(specs,), out_specs=(tokens, jax.P(), tokens))
        return lambda **given: mapped(given)

    assert_right(given, mesh_with(**sizes), wrap, aux_loss_coeff=9.0)


def test_in_fp8_a_nan_leaves_the_other_tokens_right():
    given = operands()
    given["x"] *= 1e-3
    expected = plain(**given, **SMALL)[0][1:]
    given["x"][0, 0, 0] = jnp.nan
    sets = te.QuantizerFactory.create_set(2, fp8_recipe=te.recipe.Float8CurrentScaling())
    with jax.set_mesh(mesh_with(ep=2)):
        y = np.asarray(jax.jit(partial(te.moe, **SMALL, quantizer_sets=sets))(**given)[0])
    assert np.linalg.norm(y[1:] - expected) < 0.1 * np.linalg.norm(expected)
