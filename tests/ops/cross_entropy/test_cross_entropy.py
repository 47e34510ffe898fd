import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from layers import DP, LIMITS, TP, assert_close, mesh_of, normal, place

import te_cgemm as te
from te_cgemm._src.ops.cross_entropy import oracle
from te_cgemm._src.tools import hlo

Z = 1e-2


def operands(tokens=(4, 24), hidden=16, vocabulary=40, dtype="float32"):
    labels = np.random.default_rng(2).integers(-vocabulary // 4, vocabulary, tokens, np.int32)
    return normal(0, (*tokens, hidden), dtype), normal(1, (hidden, vocabulary), dtype, hidden**-0.5), labels


def placed(mesh, x, kernel, labels):
    batch = (DP, "fsdp") if "fsdp" in mesh.axis_names else DP
    stored = ("fsdp" if "fsdp" in mesh.axis_names else None, TP)
    return place(x, mesh, (batch, TP)), place(kernel, mesh, stored), place(labels, mesh, (batch,))


def verify(loss, arrays, on_devices, reduction, columns=None):
    """`loss` takes the options, and returns what `linear_cross_entropy` does."""
    x, kernel, labels = arrays
    count = max(1, (labels >= 0).sum())
    factors = {"none": normal(3, labels.shape), "sum": np.float32(3), "mean": np.float32(3)}[reduction]
    each = np.broadcast_to(factors / (count if reduction == "mean" else 1), labels.shape)
    expected = oracle.cross_entropy(x, kernel[:, :columns], labels, each, Z)
    expected["d_kernel"] = np.pad(expected["d_kernel"], ((0, 0), (0, kernel.shape[1] - (columns or kernel.shape[1]))))
    if reduction != "none":
        expected["output"] = expected["output"].sum() / (count if reduction == "mean" else 1)

    def weighted(*args):
        output = loss(*args, z_loss=Z, reduction=reduction)
        return (output * factors).sum(), output

    with jax.default_matmul_precision("highest"):
        (dx, d_kernel), output = jax.jit(jax.grad(weighted, (0, 1), has_aux=True))(*on_devices)
        alone = jax.jit(weighted)(*on_devices)[1]
    assert (output.dtype, dx.dtype, d_kernel.dtype) == (jnp.float32, x.dtype, kernel.dtype)
    for name, actual in (("output", output), ("output", alone), ("d_x", dx), ("d_kernel", d_kernel)):
        assert_close(actual, expected[name], LIMITS[x.dtype.name], name)


REDUCTIONS = pytest.mark.parametrize("reduction", ["none", "mean"])


def test_the_oracle_agrees_with_optax():
    x, kernel, labels = operands()

    def loss(x, kernel):
        logits = jnp.dot(x, kernel, precision="highest")
        each = optax.softmax_cross_entropy_with_integer_labels(logits, np.maximum(labels, 0))
        return jnp.where(labels < 0, 0, each + Z * jax.nn.logsumexp(logits, -1) ** 2)

    cotangent = normal(3, labels.shape)
    output, pull_back = jax.vjp(loss, x, kernel)
    expected = oracle.cross_entropy(x, kernel, labels, cotangent, Z)
    for name, theirs in zip(("output", "d_x", "d_kernel"), (output, *pull_back(cotangent)), strict=True):
        assert_close(theirs, expected[name], 1e-5, name)


@REDUCTIONS
@pytest.mark.parametrize(
    ("mesh", "sizes"),
    [
        ({"dp": 2, "tpsp": 2, "fsdp": 2}, {"dtype": "bfloat16"}),
        ({"dp": 2, "tpsp": 4, "explicit": True}, {"tokens": (2, 13), "vocabulary": 37}),
        pytest.param({"dp": 1, "tpsp": 8}, {"tokens": (1, 3), "vocabulary": 5}, marks=pytest.mark.sweep),
        pytest.param({"dp": 1, "tpsp": 2, "fsdp": 4, "explicit": True}, {"dtype": "float16"}, marks=pytest.mark.sweep),
        pytest.param({"dp": 2, "tpsp": 1}, {"tokens": (3, 7)}, marks=pytest.mark.sweep),
        pytest.param({"dp": 1, "tpsp": 2}, {"tokens": (2, 9001), "hidden": 4}, marks=pytest.mark.sweep),
    ],
    ids=["fsdp", "undivided", "fewer_than_devices", "explicit_fsdp", "undivided_batch", "eight_pieces"],
)
def test_the_loss_and_both_gradients(mesh, sizes, reduction):
    mesh, arrays = mesh_of(**mesh), operands(**sizes)
    with jax.set_mesh(mesh):
        verify(te.linear_cross_entropy, arrays, placed(mesh, *arrays), reduction)


@pytest.mark.parametrize(
    ("axes", "explicit", "reduction", "backend"),
    [
        ({DP: 2, TP: 4}, True, "mean", "auto"),
        ({DP: 2, TP: 4}, True, "none", "off"),
        ({"fsdp": 4}, False, "none", "auto"),
        pytest.param({"fsdp": 2, DP: 2}, True, "mean", "auto", marks=pytest.mark.sweep),
        pytest.param({"other": 4}, False, "mean", "auto", marks=pytest.mark.filterwarnings("ignore:.*is left to XLA")),
    ],
)
def test_a_bias_a_cap_and_smoothing_on_any_mesh(axes, explicit, reduction, backend):
    x, kernel, labels = operands(vocabulary=37)

    def by_optax(x, kernel, bias):
        logits = 2 * jnp.tanh((x @ kernel + bias) / 2)
        each = optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(labels, 37), 0.3))
        each = jnp.where(labels < 0, 0, each)
        return each if reduction == "none" else each.sum() / (labels >= 0).sum()

    def ours(x, kernel, bias):
        return te.linear_cross_entropy(
            x, kernel, labels, bias=bias, softcap=2, label_smoothing=0.3, reduction=reduction
        )

    def step(loss):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(loss(*args)).sum(), (0, 1, 2)))(
            x, kernel, normal(4, 37)
        )

    expected = step(by_optax)
    kinds = (jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto,) * len(axes)
    with jax.set_mesh(jax.make_mesh(tuple(axes.values()), tuple(axes), kinds)), te.use_backend(backend):
        jax.tree.map(lambda found, right: assert_close(found, right, 2e-5), step(ours), expected)


@pytest.mark.parametrize("backend", ["auto", "off"])
def test_bfloat16_operands_give_log_probabilities_of_float32_precision(backend):
    x, kernel, labels = operands(dtype="bfloat16")
    x *= 16
    with jax.set_mesh(mesh_of(2, 2)), te.use_backend(backend):
        found = jax.jit(te.linear_cross_entropy)(x, kernel, labels)
    np.testing.assert_allclose(found, oracle.cross_entropy(x, kernel, labels, labels, 0)["output"], atol=1e-4)


def test_without_a_mesh_and_with_a_padded_table():
    x, kernel, labels = operands()
    arrays = x, kernel, np.minimum(labels, 32)

    def tied(x, kernel, labels, **options):
        return te.linear_cross_entropy(x, kernel, labels, vocabulary_size=33, **options)

    verify(tied, arrays, arrays, "sum", columns=33)


@pytest.mark.sweep
@REDUCTIONS
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axes", [{DP}, {DP, TP}], ids=["dp", "all"])
def test_inside_a_users_shard_map(axes, check_vma, reduction):
    mesh, arrays, tp = mesh_of(2, 4), operands(), TP if TP in axes else None

    def mapped(x, kernel, labels, z_loss, reduction):
        def on_shards(*args):
            if reduction == "none":
                return te.linear_cross_entropy(*args, z_loss=z_loss)
            return jax.lax.psum(te.linear_cross_entropy(*args, z_loss=z_loss, reduction="sum"), DP)

        specs = {"in_specs": (jax.P(DP, tp), jax.P(None, tp), jax.P(DP, tp))}
        specs["out_specs"] = jax.P(DP, tp) if reduction == "none" else jax.P()
        result = jax.shard_map(on_shards, axis_names=axes, check_vma=check_vma, **specs)(x, kernel, labels)
        return result if reduction == "none" else result / (labels >= 0).sum()

    with jax.set_mesh(mesh):
        verify(mapped, arrays, placed(mesh, *arrays), reduction)


@pytest.mark.sweep
@REDUCTIONS
@pytest.mark.parametrize("transform", ["remat", "vmap", "spmd_vmap"])
def test_under_a_transformation(transform, reduction):
    mesh, arrays = mesh_of(2, 4), operands()

    def transformed(x, kernel, labels, z_loss, reduction):
        def loss(x, labels):
            return te.linear_cross_entropy(x, kernel, labels, z_loss=z_loss, reduction=reduction.replace("mean", "sum"))

        if transform == "remat":
            result = jax.checkpoint(loss)(x, labels)
        else:
            mapped = jax.vmap(loss, spmd_axis_name=DP if transform == "spmd_vmap" else None)
            result = mapped(x.reshape(2, 2, 24, -1), labels.reshape(2, 2, 24))
        return result.reshape(4, 24) if reduction == "none" else result.sum() / (labels >= 0).sum()

    with jax.set_mesh(mesh):
        verify(transformed, arrays, placed(mesh, *arrays), reduction)


@pytest.mark.sweep
def test_a_tied_table_gets_both_of_its_gradients():
    mesh, (_, kernel, labels) = mesh_of(2, 4), operands()

    def plain(x, head, labels):
        return jnp.where(labels < 0, 0, optax.softmax_cross_entropy_with_integer_labels(x @ head, abs(labels)))

    def model(loss):
        return lambda table: loss(table[abs(labels)[:, ::-1]], table.T, labels)

    with jax.set_mesh(mesh):
        errors = te.check_gradients(model(te.linear_cross_entropy), model(plain), place(kernel.T, mesh, (TP,)))
    assert errors.keys() == {"output", "d_table"}


def test_ignored_tokens_and_impossible_labels():
    x, kernel, labels = operands(tokens=(1, 8))
    step = jax.jit(jax.value_and_grad(lambda *a: te.linear_cross_entropy(*a, reduction="mean"), (0, 1)))
    labels[0, :2] = -100, 3
    spoiled = x.copy()
    spoiled[0, 0] = np.nan
    jax.tree.map(np.testing.assert_array_equal, step(spoiled, kernel, labels), step(x, kernel, labels))
    assert not any(np.any(each) for each in jax.tree.leaves(step(x, kernel, np.full_like(labels, -1))))
    labels[0, 1] = 40
    assert all(np.isnan(each).any() for each in jax.tree.leaves(step(x, kernel, labels)))


@REDUCTIONS
def test_no_array_holds_a_devices_logits(reduction):
    mesh, arrays = mesh_of(1, 2), operands(tokens=(1, 256), hidden=2, vocabulary=512)
    with jax.set_mesh(mesh):
        step = jax.value_and_grad(lambda *a: te.linear_cross_entropy(*a, reduction=reduction).sum(), (0, 1))
        text = jax.jit(step).lower(*placed(mesh, *arrays)).compile().as_text()
    sizes = [math.prod(shape.dims) for each in hlo.parse(text.splitlines()).instructions() for shape in each.shapes]
    assert max(sizes) == 256 * 256 // 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": np.ones((40, 16), np.float32)}, ValueError, r"needs `\.T`"),
        ({"labels": np.ones((4, 24, 40), np.int32)}, ValueError, "one for each token"),
        ({"labels": np.ones((4, 24), np.float32)}, TypeError, "array of integers"),
        ({"vocabulary_size": 41}, ValueError, "from 1 to 40"),
        ({"z_loss": "1e-4"}, TypeError, "a Python number"),
        ({"bias": np.ones(16, np.float32)}, ValueError, "one for each column"),
        ({"softcap": 0}, ValueError, "None for no cap"),
        ({"label_smoothing": 10}, ValueError, "from 0 to 1"),
        ({"reduction": "average"}, ValueError, "'none', 'sum', 'mean'"),
    ],
)
def test_a_bad_call_names_the_remedy(change, error, message):
    with pytest.raises(error, match=message):
        te.linear_cross_entropy(**dict(zip(("x", "kernel", "labels"), operands(), strict=True)) | change)
