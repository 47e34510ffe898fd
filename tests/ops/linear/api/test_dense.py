import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from layers import (
    AG,
    DP,
    LAST,
    NONE,
    OP_SETS,
    RS,
    TP,
    Layer,
    assert_close,
    collectives_in,
    dense_layer,
    mesh_of,
    norm_operands,
    normal,
    place,
    ring_permutes,
)

import te_cgemm as te
from te_cgemm._src.ops.linear import oracle

each_op = pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)
each_mesh_type = pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])


@each_op
@pytest.mark.parametrize(("dp", "tpsp", "explicit"), [(2, 1, False), (2, 3, False), (2, 3, True), (1, 8, True)])
def test_ring_uses_only_permutes_and_sums_of_parameter_gradients(op_set, explicit, dp, tpsp):
    found = collectives_in(dense_layer(op_set).verify(mesh_of(dp, tpsp, explicit=explicit)))
    assert found["collective-permute"] in ring_permutes(tpsp, 3 if op_set is AG else 2, regathers=op_set is AG)
    assert found.keys() <= {"collective-permute", "all-reduce"}


@each_op
@each_mesh_type
def test_xla_uses_plain_collectives(op_set, explicit):
    found = collectives_in(dense_layer(op_set).verify(mesh_of(2, 4, explicit=explicit), "xla"))
    assert found.keys() == {"all-gather", "reduce-scatter", "all-reduce"}


@each_op
@each_mesh_type
def test_reference_matches_the_oracle(op_set, explicit):
    layer = dense_layer(op_set)
    layer.apply = dense_layer(NONE).apply
    layer.verify(mesh_of(2, 4, explicit=explicit))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: dense_layer(AG, features=(8, 16)),
        lambda: dense_layer(AG, features=(2, 32), split=1),
        lambda: dense_layer(AG, features=(3, 8, 16), split=1),
        lambda: dense_layer(AG, features=(8, 16), split=1, kernel_axes=(None, None, TP)),
        lambda: dense_layer(AG, features=(2, 16), output_axes=(DP, None, TP, None)),
        lambda: dense_layer(RS, contracted=(8, 16)),
        lambda: dense_layer(RS, contracted=(8, 16), split=1, input_axes=(DP, None, None, TP)),
        lambda: dense_layer(AG, tokens=(24,)),
        lambda: dense_layer(RS, tokens=(24,)),
        lambda: dense_layer(AG, tokens=(24, 4), transpose_batch_sequence=True),
        lambda: dense_layer(RS, tokens=(24, 4), transpose_batch_sequence=True),
    ],
)
def test_usual_layouts_need_no_resharding(layer):
    assert collectives_in(layer().verify(mesh_of(2, 2))).keys() == {"collective-permute", "all-reduce"}


@each_op
@each_mesh_type
def test_results_have_the_documented_layouts(op_set, explicit):
    mesh, layer = mesh_of(2, 4, explicit=explicit), dense_layer(op_set)
    shardings = layer.verify(mesh).output_shardings
    assert shardings["output"].is_equivalent_to(NamedSharding(mesh, P(DP, None, TP) if op_set is AG else P(DP, TP)), 3)
    for name, array in layer.placed(mesh).items():
        assert shardings[f"d_{name}"].is_equivalent_to(array.sharding, array.ndim), name


@each_op
@each_mesh_type
def test_fsdp_gathers_the_kernel_once_and_scatters_its_gradient(op_set, explicit):
    mesh, layer = mesh_of(2, 2, fsdp=2, explicit=explicit), dense_layer(op_set, batch=(DP, "fsdp"))
    layer.specs["kernel"] = ["fsdp", TP] if op_set is AG else [TP, "fsdp"]
    compiled = layer.verify(mesh)
    assert (collectives_in(compiled)["all-gather"], collectives_in(compiled)["reduce-scatter"]) == (1, 1)
    assert compiled.output_shardings["d_kernel"].is_equivalent_to(layer.placed(mesh)["kernel"].sharding, 2)


@each_op
@pytest.mark.parametrize("tpsp", [("a", "b"), ("b", "a")], ids="".join)
def test_tpsp_over_a_tuple_of_axes_in_either_order(op_set, tpsp):
    mesh = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("a", "b"))
    with te.autocast(mesh_resource=te.MeshResource(tpsp_resource=tpsp)):
        assert "all-gather" not in collectives_in(dense_layer(op_set, batch=None, tp=tpsp).verify(mesh))


@each_op
def test_context_parallel_tokens_stay_where_they_are(op_set):
    mesh, layer = Mesh(np.array(jax.devices()).reshape(2, 2, 2), (DP, "cp", TP)), dense_layer(op_set)
    layer.specs["x"][1] = ("cp", TP) if op_set is AG else "cp"
    with te.autocast(mesh_resource=te.MeshResource(dp_resource=DP, cp_resource="cp", tpsp_resource=TP)):
        assert collectives_in(layer.verify(mesh)).keys() == {"collective-permute", "all-reduce"}


@each_op
@pytest.mark.parametrize("types", [(AxisType.Auto, AxisType.Explicit), (AxisType.Explicit, AxisType.Auto)], ids=str)
def test_a_mesh_of_mixed_axis_types(op_set, types):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 4), (DP, TP), axis_types=types)
    assert collectives_in(dense_layer(op_set).verify(mesh)).keys() == {"collective-permute", "all-reduce"}


@each_op
def test_gemm_takes_a_transposed_kernel(op_set):
    layer = dense_layer(op_set)
    layer.apply = lambda x, kernel, bias: te.gemm(x, kernel.T, bias, ((2,), (1,)), collective_op=op_set.forward)
    assert collectives_in(layer.verify(mesh_of(2, 4))).keys() == {"collective-permute", "all-reduce"}


def test_gemm_contracts_over_tokens_without_a_mesh():
    x, dy = normal(0, (4, 6, 8)), normal(1, (4, 6, 10))
    assert_close(te.gemm(x, dy, contracting_dims=((0, 1), (0, 1))), np.einsum("bsk,bsn->kn", x, dy), 1e-5)


@each_op
@pytest.mark.parametrize(("norm_type", "explicit"), [("layernorm", False), ("rmsnorm", True)])
def test_layernorm_dense(op_set, explicit, norm_type):
    plain = dense_layer(op_set)
    o = plain.operands | norm_operands(plain.operands["x"].shape, "float32", norm_type)
    normed, pull_back = oracle.norm(o["x"], o["gamma"], o.get("beta"), norm_type)
    expected = oracle.dense(normed, o["kernel"], o["bias"], plain.cotangent)

    def apply(x, kernel, gamma, bias, beta=None):
        return te.layernorm_dense(x, kernel, gamma, beta, bias, norm_type, collective_op_set=op_set)

    specs = dict.fromkeys(o, ()) | plain.specs
    Layer(apply, o, specs, plain.cotangent, expected | pull_back(expected["d_x"])).verify(
        mesh_of(2, 4, explicit=explicit)
    )


@each_op
def test_float32_parameters_get_float32_gradients(op_set):
    layer, mesh = dense_layer(op_set, dtype="bfloat16"), mesh_of(2, 4)
    layer.operands |= {name: layer.operands[name].astype(np.float32) for name in ("kernel", "bias")}
    shapes = layer.verify(mesh).out_info
    assert [shapes[name].dtype for name in ("d_x", "d_kernel", "d_bias")] == [jnp.bfloat16, jnp.float32, jnp.float32]


def scatter_of_partials(partials, backend, op_set=RS):
    """Reduce-scatter in bfloat16, where device i's partial sum is the sum of partials[i]."""
    mesh = mesh_of(1, len(partials))
    kernel = place(np.array(partials, jnp.bfloat16).reshape(-1, 1), mesh, [TP])
    x = place(np.ones((1, len(partials), kernel.shape[0]), jnp.bfloat16), mesh, [None, None, TP])
    with jax.set_mesh(mesh), te.use_backend(backend):
        return set(np.asarray(te.dense(x, kernel, None, LAST, collective_op_set=op_set), float).flat)


def test_the_ring_adds_partial_sums_in_float32():
    assert scatter_of_partials([[256], [1], [1], [1], [1], [1], [1], [2]], "ring") == {264}


@pytest.mark.parametrize(
    ("backend", "op_set"),
    [("pipeline", RS), ("ring", RS), ("xla", RS), ("xla", NONE)],
    ids=["pipeline", "ring", "xla", "none"],
)
def test_all_reduce_in_fp32_keeps_partial_sums_unrounded(backend, op_set, monkeypatch):
    monkeypatch.setenv("NVTE_JAX_ALL_REDUCE_IN_FP32", "1")
    assert scatter_of_partials([[256, 1], [-256, 0]], backend, op_set) == {1}


@pytest.mark.parametrize(("setting", "dtype"), [("0", "bf16"), ("1", "f32")])
@pytest.mark.parametrize(
    ("backend", "sent"),
    [("pipeline", "[1,3,72]{2,1,0} reduce-scatter("), ("ring", "[2,12,72]{2,1,0} collective-permute(")],
)
def test_all_reduce_in_fp32_widens_every_sum_that_crosses_a_link(backend, sent, setting, dtype, monkeypatch):
    monkeypatch.setenv("NVTE_JAX_ALL_REDUCE_IN_FP32", setting)
    mesh, layer = mesh_of(2, 2), dense_layer(RS, dtype="bfloat16")
    with jax.set_mesh(mesh), te.use_backend(backend):
        text = jax.jit(layer.step).lower(layer.placed(mesh)).as_text(dialect="hlo")
    assert f"{dtype}{sent}" in text
    assert f"{dtype}[24,72]{{1,0}} all-reduce(" in text
