"""Wherever the plain formula is finite, so is the loss, in pieces and where it is left to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import TP, assert_close, normal

import te_cgemm as te

pytestmark = [
    pytest.mark.parametrize("first_axis", ["data", "replica"], ids=["pieces", "left_to_xla"]),
    pytest.mark.filterwarnings("ignore:.*is left to XLA"),
]
X, KERNEL = normal(0, (2, 8, 8)), normal(1, (8, 16))
LABELS = np.random.default_rng(2).integers(4, 16, (2, 8), np.int32)


def plain(x, kernel, labels):
    logits = jnp.where(labels[..., None] < 0, 0, x) @ kernel
    chosen = jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    return jnp.where(labels < 0, 0, -chosen)


def assert_like_plain(first_axis, x, kernel, labels):
    def step(loss):
        return jax.jit(jax.value_and_grad(lambda x, kernel: loss(x, kernel).sum(), (0, 1)))(x, kernel)

    expected = step(lambda x, kernel: plain(x, kernel, labels))
    with jax.set_mesh(jax.make_mesh((2, 4), (first_axis, TP), (jax.sharding.AxisType.Auto,) * 2)):
        for reduction in ("none", "sum"):
            actual = step(lambda x, kernel, how=reduction: te.linear_cross_entropy(x, kernel, labels, reduction=how))
            jax.tree.map(lambda ours, theirs: assert_close(ours, theirs, 1e-5), actual, expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_token_without_a_label_may_hold_anything(first_axis, value):
    x, labels = X.copy(), LABELS.copy()
    x[0, -1], labels[0, -1] = value, -1
    assert_like_plain(first_axis, x, KERNEL, labels)


def test_logits_whose_square_overflows(first_axis):
    assert_like_plain(first_axis, np.float32(1e25) * X, KERNEL, LABELS)


def test_equal_logits_so_large_that_they_swallow_the_logarithm_of_their_number(first_axis):
    x, kernel = np.zeros_like(X), KERNEL.copy()
    x[..., 0], kernel[0] = 2**15, 2**15
    assert_like_plain(first_axis, x, kernel, LABELS)


def test_a_devices_whole_slice_of_logits_is_minus_infinity(first_axis):
    x, kernel = X.copy(), KERNEL.copy()
    x[..., 0], kernel[0, :4], kernel[0, 4:] = 1e20, -1e20, 0
    assert_like_plain(first_axis, x, kernel, LABELS)
