import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers import LIMITS, assert_close, mesh_of, normal

import te_cgemm as te

SIZES = np.array([3, 0, 21, 1, 9])  # They leave six of the forty rows.


def operands(dtype="float32"):
    return normal(0, (40, 12), dtype), normal(1, (5, 12, 7), dtype), normal(2, (5, 7), dtype), normal(3, (40, 7), dtype)


def expected(x, kernel, bias, dy, sizes=SIZES):
    x, kernel, bias, dy = (each.astype(np.float64) for each in (x, kernel, bias, dy))
    y, dx, d_kernel, d_bias = map(np.zeros_like, (dy, x, kernel, bias))
    for group, rows in enumerate(np.split(np.arange(len(x)), np.cumsum(sizes))[:-1]):
        y[rows], dx[rows] = x[rows] @ kernel[group] + bias[group], dy[rows] @ kernel[group].T
        d_kernel[group], d_bias[group] = x[rows].T @ dy[rows], dy[rows].sum(0)
    return y, dx, d_kernel, d_bias


def results(x, kernel, bias, dy, sizes=SIZES, transposed=False, **options):
    def layer(x, kernel, bias):
        dims = (1,), (1 + transposed,)
        return te.grouped_dense(x, kernel.mT if transposed else kernel, sizes, dims, bias, **options)

    y, pull_back = jax.vjp(layer, x, kernel, bias)
    return y, *pull_back(dy)


def assert_all_close(found, wanted, limit):
    for name, ours, theirs in zip(("y", "dx", "d_kernel", "d_bias"), found, wanted, strict=True):
        assert_close(ours, theirs, limit, name)


@pytest.mark.parametrize(("dtype", "transposed"), [("float32", False), ("bfloat16", True)])
def test_the_result_and_gradients_whatever_the_rows_after_the_last_group_hold(dtype, transposed):
    x, kernel, bias, dy = operands(dtype)
    x[34:] = dy[34:] = np.nan
    assert_all_close(results(x, kernel, bias, dy, transposed=transposed), expected(x, kernel, bias, dy), LIMITS[dtype])


def test_traced_sizes_that_do_not_add_up_are_cut_to_the_rows():
    step = jax.jit(results)
    for sizes, meant in [([30, -5, 30, 4, 0], [30, 0, 10, 0, 0]), ([2**31 - 1] * 5, [40, 0, 0, 0, 0])]:
        assert_all_close(step(*operands(), np.int32(sizes)), expected(*operands(), meant), 1e-5)


@pytest.mark.sweep
def test_fp8_gives_each_group_its_own_scale():
    x, kernel, bias, dy = operands()
    kernel[2] *= 1e-7
    x[34:] = np.inf
    fp8 = te.QuantizerFactory.create_set(fp8_recipe=te.recipe.Float8CurrentScaling(), n_groups=5)
    found, wanted = results(x, kernel, 0 * bias, dy, quantizer_set=fp8), expected(x, kernel, 0 * bias, dy)
    assert_all_close(found, wanted, 0.15)
    assert 1e-3 < abs(found[0][3:24] - wanted[0][3:24]).max() / abs(wanted[0][3:24]).max() < 0.15


@pytest.mark.sweep
@pytest.mark.parametrize("explicit", [False, True])
def test_on_a_mesh_it_is_right_inside_shard_map_and_warns_outside(explicit):
    x, kernel, bias, dy = operands()
    sizes, mesh = np.array([[3, 0, 9, 1, 7], [0, 0, 0, 20, 0]]), mesh_of(2, 1, explicit=explicit)
    halves = [
        expected(x[rows], kernel, bias, dy[rows], own)
        for rows, own in zip(np.split(np.arange(40), 2), sizes, strict=True)
    ]
    wanted = [np.concatenate(pair) if i < 2 else sum(pair) for i, pair in enumerate(zip(*halves, strict=True))]
    rows, whole = jax.P("data"), jax.P()
    with jax.set_mesh(mesh):
        specs = rows, whole, whole, rows, rows
        mapped = jax.shard_map(results, in_specs=specs, out_specs=(rows, rows, whole, whole))
        assert_all_close(
            jax.jit(mapped)(*map(jax.device_put, (x, kernel, bias, dy, sizes.ravel()), specs)), wanted, 1e-5
        )
        with pytest.warns(UserWarning, match="repeats all its work"):
            assert_all_close(results(x, kernel, bias, dy), expected(x, kernel, bias, dy), 1e-5)


def test_no_rows_give_zero_gradients():
    x, kernel, bias, dy = operands()
    y, _, d_kernel, _ = results(x[:0], kernel, bias, dy[:0], 0 * SIZES)
    assert (y.shape, d_kernel.shape, d_kernel.any()) == ((0, 7), kernel.shape, False)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"group_sizes": [30, 0, 0, 0, 11]}, ValueError, "adds up to 41"),
        ({"group_sizes": [-1, 0, 0, 0, 1]}, ValueError, "the least is -1"),
        ({"group_sizes": [1, 2]}, ValueError, "5 groups"),
        ({"group_sizes": SIZES / 1}, TypeError, "integers"),
        ({"kernel": np.ones((12, 7), "f")}, ValueError, r"\[groups, features, outputs\]"),
        ({"contracting_dims": ((1,), (2,))}, ValueError, "pairs sizes"),
        ({"bias": np.ones(7, "f")}, ValueError, "a row for each group"),
        ({"preferred_element_type": jnp.int32}, TypeError, "bfloat16"),
        ({"group_offset": 1}, NotImplementedError, "group_offset"),
    ],
)
def test_a_bad_call_names_its_remedy(change, error, text):
    with pytest.raises(error, match=text):
        te.grouped_dense(**{"x": operands()[0], "kernel": operands()[1], "group_sizes": SIZES} | change)


@pytest.mark.parametrize(("value", "error"), [("kernel", NotImplementedError), ("fast", ValueError)])
def test_a_way_that_cannot_run_here_is_refused(monkeypatch, value, error):
    monkeypatch.setenv("TE_CGEMM_GROUPED_GEMM", value)
    with pytest.raises(error, match="TE_CGEMM_GROUPED_GEMM"):
        te.grouped_dense(*operands()[:2], SIZES)
