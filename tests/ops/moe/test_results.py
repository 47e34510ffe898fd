"""The output and every gradient, against a block in which every expert sees every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from layers import normal
from mixtures import SMALL, assert_right, assert_same, favouring, mesh_with, operands, plain, step_of

import te_cgemm as te

GROUPED = {"num_experts": 16, "num_experts_per_tok": 4, "num_groups": 4, "group_topk": 2}
ROUTERS = {
    "pre_softmax": {"use_pre_softmax": True, "activation_type": "gelu"},
    "one_sigmoid": {"score_function": "sigmoid", "num_experts_per_tok": 1},
    "all_experts": {"num_experts_per_tok": 8},
    "grouped_softmax": GROUPED,
    "grouped_pre_softmax": GROUPED | {"use_pre_softmax": True},
    "grouped_sqrtsoftplus": GROUPED | {"score_function": "sqrtsoftplus"},
}


def test_on_all_four_axes_with_biases_and_a_sequence_that_needs_padding():
    mesh = mesh_with(fsdp=2, ep=2, tpsp=2)
    received, is_chosen = assert_right(operands((4, 11), biases=True), mesh, aux_loss_coeff=50.0)
    assert received.shape == (8, 1)
    assert received.reshape(2, 2, 2).sum((0, 2)).tolist() == is_chosen.reshape(-1, 2, 4).sum((0, 2)).tolist()


@pytest.mark.parametrize("backend", ["pipeline", pytest.param("xla", marks=pytest.mark.sweep)])
def test_no_token_is_dropped_when_one_device_gets_all(backend):
    with te.use_backend(backend):
        received, _ = assert_right(favouring(operands((4, 24)), 2, 3), mesh_with(ep=4))
    assert received.ravel().tolist() == [0, 192, 0, 0]


@pytest.mark.sweep
def test_ep_groups_that_need_different_numbers_of_rounds():
    even, lopsided = operands((8, 24)), favouring(operands((8, 24)), 0, 1)
    lopsided["x"][4:] = even["x"][4:] * (np.arange(16) > 0)
    received, _ = assert_right(lopsided, mesh_with(dp=2, ep=4))
    assert received[0] == 192 > 2 * received[4:].max()


@pytest.mark.sweep
@pytest.mark.parametrize("options", ROUTERS.values(), ids=list(ROUTERS))
@pytest.mark.sample(3)
def test_each_router_without_a_mesh(options):
    given = operands(experts=(SMALL | options)["num_experts"])
    if options.get("score_function"):
        given["expert_bias"] = normal(9, len(given["wi"]), scale=0.2)
    assert_right(given, **options, scaling_factor=2.5, aux_loss_coeff=50.0)


def test_over_a_capacity_the_overflow_is_reported_and_exactly_that_many_assignments_are_lost():
    given, capacity = favouring(operands((4, 12)), 1), 40
    is_chosen = np.asarray(plain(**given, **SMALL)[2])
    turns = is_chosen.T.reshape(4, -1).cumsum(1).reshape(8, -1).T  # By expert, and then in the batch's order.
    expected, _ = step_of(lambda **given: plain(**given, is_kept=turns <= capacity, **SMALL))(given)
    with jax.set_mesh(mesh_with(ep=4)):
        found, received = step_of(lambda **given: te.moe(**given, **SMALL, recv_capacity_per_rank=capacity))(given)
    assert_same(found, expected)
    assert received.ravel().tolist() == is_chosen.reshape(-1, 4, 2).sum((0, 2)).tolist()
    assert received.max() > capacity


@pytest.mark.sweep
def test_a_nan_in_one_token_reaches_no_other_tokens_output():
    given = operands((4, 12))
    expected = np.asarray(plain(**given, **SMALL)[0]).reshape(48, -1)
    given["x"][0, 0, 0] = np.nan
    with jax.set_mesh(mesh_with(ep=4)):
        y = np.asarray(te.moe(**given, **SMALL)[0]).reshape(48, -1)
    assert np.isnan(y[0]).all()
    np.testing.assert_allclose(y[1:], expected[1:], atol=1e-5)


@pytest.mark.sweep
def test_fp8_is_close_to_float32_but_not_the_same_whatever_the_scale_of_an_expert():
    given = favouring(operands((4, 32), biases=True), 0)
    given["wi"][1:] *= 1e-3
    given["wo"][1:] *= 1e3
    given |= {name: given[name] * 0 for name in ("wi_0_bias", "wi_1_bias")}
    sets = te.QuantizerFactory.create_set(2, fp8_recipe=te.recipe.Float8CurrentScaling(), n_groups=8)
    assert_right(given, mesh_with(dp=2, ep=2), limit=0.2, quantizer_sets=sets)
    with pytest.raises(AssertionError):
        assert_right(given, mesh_with(dp=2, ep=2), limit=1e-3, quantizer_sets=sets)


@pytest.mark.sweep
@settings(max_examples=5, phases=[Phase.generate])
@given(
    st.sampled_from([(1, 1, 8, 1), (2, 1, 4, 1), (1, 2, 2, 2), (1, 1, 3, 2), (2, 2, 1, 2)]),
    st.tuples(st.integers(1, 9), st.integers(1, 70)),
    st.integers(1, 3),
    st.sets(st.integers(0, 2)),
    st.sampled_from([1, 1.25, 8]),
    st.booleans(),
)
def test_any_mesh_shape_and_routing(sizes, tokens, local, favoured, headroom, explicit):
    experts = max(3, local * sizes[2]) if sizes[2] == 1 else max(2, local) * sizes[2]
    given = favouring(operands(tokens, experts), *favoured)
    options = {"num_experts": experts, "num_experts_per_tok": 3, "aux_loss_coeff": 9.0, "headroom": headroom}
    received, _ = assert_right(given, mesh_with(*sizes, explicit=explicit), **options)
    assert received.sum() == 3 * np.prod(tokens)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"num_experts_per_tok": 9}, ValueError, "above num_experts=8"),
        ({"num_experts_per_tok": 0}, ValueError, "1 or more"),
        (operands(experts=6) | {"num_experts": 6}, ValueError, "num_experts=6 cannot be shared equally among the 4"),
        ({"num_experts": 4}, ValueError, r"gate_kernel has shape \(16, 8\): pass one of shape \(16, 4\)"),
        ({"wi": np.ones((8, 16, 24), "f")}, ValueError, r"2 \* ffn"),
        ({"x": np.ones((8, 0, 16), "f")}, ValueError, "at least one token"),
        ({"score_function": "tanh"}, ValueError, "'sigmoid'"),
        ({"num_groups": 3, "group_topk": 1}, ValueError, "divides num_experts"),
        ({"num_groups": 8, "group_topk": 1}, ValueError, "hold enough experts"),
        ({"num_groups": 2}, ValueError, "group_topk=None"),
        ({"expert_bias": np.ones(8, "f")}, ValueError, "does not work with softmax"),
        ({"recv_capacity_per_rank": 0}, ValueError, "1 or more"),
        ({"headroom": 0.5}, ValueError, "1 or more"),
        ({"aux_loss_coeff": jnp.ones}, TypeError, "Python number"),
        ({"activation_type": "swiglu"}, ValueError, "unknown activation"),
        ({"cudnn_native_weight_layout": True}, NotImplementedError, "not supported"),
    ],
)
def test_a_bad_call_names_its_remedy(change, error, text):
    with jax.set_mesh(mesh_with(ep=4)), pytest.raises(error, match=text):
        te.moe(**operands() | SMALL | change)


def test_what_it_lacks_is_refused_and_never_replaced():
    delayed = te.QuantizerFactory.create_set(2, fp8_recipe=te.recipe.DelayedScaling())
    with jax.set_mesh(mesh_with(ep=4)), pytest.raises(NotImplementedError, match="Use Float8CurrentScaling"):
        te.moe(**operands(), **SMALL, quantizer_sets=delayed)
