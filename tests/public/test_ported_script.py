"""A script for Transformer Engine, with one word replaced."""

import jax
import jax.numpy as jnp
from layers import DP, TP, assert_close, mesh_of, normal

import te_cgemm.jax as te
import te_cgemm.jax.cpp_extensions as tex
from te_cgemm.common import recipe
from te_cgemm.jax.checkpoint_policies import dots_and_te_gemms_with_no_batch_dims
from te_cgemm.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet
from te_cgemm.jax.dense import dense
from te_cgemm.jax.quantize import QuantizerFactory, ScalingMode, is_fp8_available
from te_cgemm.jax.sharding import BATCH_AXES, SEQLEN_TP_AXES, MeshResource


def test_its_imports_and_calls():
    x, kernel, bias = normal(0, (4, 16, 32)), normal(1, (32, 64)), normal(2, (64,))
    resource = MeshResource(dp_resource=DP, tpsp_resource=TP)
    assert is_fp8_available(ScalingMode.CURRENT_TENSOR_SCALING) == (True, "")

    def layer(x):
        return dense(
            x,
            kernel,
            bias,
            ((2,), (0,)),
            input_axes=(BATCH_AXES, SEQLEN_TP_AXES, None),
            collective_op_set=CollectiveOpSet.create(CollectiveOp.ALL_GATHER),
            quantizer_set=QuantizerFactory.create_set(),
        )

    with jax.set_mesh(mesh_of(2, 2)), te.autocast(True, recipe.Float8CurrentScaling(), resource):
        y = tex.gemm(x, kernel, bias, fuse_bias=True, collective_op=CollectiveOp.ALL_GATHER)
        in_fp8 = jax.jit(jax.checkpoint(layer, policy=dots_and_te_gemms_with_no_batch_dims))(x)
    assert_close(y, x @ kernel + bias, 1e-5)
    assert 1e-3 < jnp.abs(in_fp8 - y).max() / jnp.abs(y).max() < 0.1


def test_fp8_is_not_available_on_an_older_gpu(monkeypatch):
    monkeypatch.setattr("te_cgemm._src.fp8.limits.compute_capability", lambda mesh: 8.0)
    reason = "Float8CurrentScaling needs compute capability 8.9; this GPU has 8.0. Turn FP8 off."
    assert is_fp8_available() == (False, reason)
