"""A bad call raises while tracing, and names the argument, its value and the remedy."""

import importlib
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from layers import AG, DP, LAST, RS, TP, mesh_of

import te_cgemm as te


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def dense(**changes):
    usual = {"x": zeros(4, 8, 16), "kernel": zeros(16, 24), "contracting_dims": LAST, "collective_op_set": AG}
    return te.dense(**usual | changes)


def mlp(**changes):
    usual = {
        "x": zeros(4, 8, 16),
        "gamma": zeros(16),
        "beta": None,
        "kernels": [zeros(16, 1, 24), zeros(24, 16)],
        "biases": [None, None],
        "norm_type": "rmsnorm",
        "collective_op_sets": (AG, RS),
    }
    return te.layernorm_mlp(**usual | changes)


def under(context, call=dense, **changes):
    with context:
        return call(**changes)


def resource(**fields):
    return te.autocast(mesh_resource=te.MeshResource(**fields))


def uneven_scatter_in_a_shard_map():
    scatter = jax.shard_map(lambda: dense(x=zeros(4, 7, 16), collective_op_set=RS), in_specs=(), out_specs=P(None, TP))
    return scatter()


BAD_CALLS = {
    r"tpsp_resource='model'.*no axis 'model'.*Use one of \('data'": lambda: under(resource(tpsp_resource="model")),
    r"needs a TPSP axis.*tpsp_resource=": lambda: under(resource(tp_resource=TP)),
    r"'data' two roles": lambda: under(resource(dp_resource=DP, tpsp_resource=DP)),
    r"input_axes=.*unknown axis 'seq'.*logical_axis_rules": lambda: dense(input_axes=(DP, "seq", None)),
    r"kernel_axes=.*no axis 'model'": lambda: under(
        nn.logical_axis_rules([("mlp", "model")]), kernel_axes=(None, "mlp")
    ),
    r"output_axes=\('data',\) does not fit an array of 3 dims": lambda: dense(output_axes=(DP,)),
    r"kernel_axes=.*on a feature dim.*REDUCE_SCATTER": lambda: dense(kernel_axes=(TP, None)),
    r"pairs sizes \(16,\) of x .* \(12,\) of kernel.*equal size": lambda: dense(kernel=zeros(12, 24)),
    r"contracting_dims=\(\(3,\), \(0,\)\) does not fit x": lambda: dense(contracting_dims=((3,), (0,))),
    r"contracting_dims=2: pass a pair": lambda: dense(contracting_dims=2),
    r"Pass contracting_dims=\(\(2,\), \(0,\)\)": lambda: te.dense(zeros(4, 16, 16), zeros(16, 24)),
    r"kernel has shape \(16, 22\).*4 does not divide 22. Pad that dim to 24": lambda: dense(kernel=zeros(16, 22)),
    r"contracting dims over 4.*divide 6": lambda: dense(x=zeros(4, 8, 6), kernel=zeros(6, 24), collective_op_set=RS),
    r"bias has shape \(16,\): pass one of shape \(24,\)": lambda: dense(bias=zeros(16)),
    r"x has dtype int32: cast it": lambda: dense(x=zeros(4, 8, 16, dtype=np.int32)),
    r"needs tokens and features": lambda: dense(x=zeros(16)),
    r"collective_op_set=.*CollectiveOpSet.create": lambda: dense(collective_op_set=te.CollectiveOp.ALL_GATHER),
    r"backward op must be the transpose": lambda: dense(collective_op_set=te.CollectiveOpSet(AG.forward, AG.forward)),
    r"collective_op='all_gather'": lambda: te.gemm(zeros(8, 16), zeros(16, 24), collective_op="all_gather"),
    r"sequence of 7 inside a shard_map.*multiple of 4": uneven_scatter_in_a_shard_map,
    r"activation_type=\('gleu',\).*Use one of linear, gelu": lambda: mlp(activation_type=("gleu",)),
    r"activation_type='gelu': pass a tuple": lambda: mlp(activation_type="gelu"),
    r"activation_params=.*only the keys limit": lambda: mlp(activation_params={"max": 1}),
    r"kernels\[0\] has shape \(16, 1, 24\).*\(16, 2, ffn\)": lambda: mlp(activation_type=("silu", "linear")),
    r"kernels\[1\] has shape \(16, 24\)": lambda: mlp(kernels=[zeros(16, 1, 24), zeros(16, 24)]),
    r"kernels\[0\].*does not divide 22": lambda: mlp(kernels=[zeros(16, 1, 22), zeros(22, 16)]),
    r"biases has 1 entries": lambda: mlp(biases=[None]),
    r"gamma has shape \(8,\)": lambda: mlp(gamma=zeros(8)),
    r"beta is given.*beta=None": lambda: mlp(beta=zeros(16)),
    r"norm_type='batchnorm'": lambda: mlp(norm_type="batchnorm"),
    r"ALL_GATHER or NONE first": lambda: mlp(collective_op_sets=(RS, AG)),
    r"use_backend\('rnig'\).*auto, off, pipeline, ring": lambda: under(te.use_backend("rnig")),
}


@pytest.mark.parametrize("message", BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_call(message):
    with jax.set_mesh(mesh_of(2, 4)), pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(BAD_CALLS[message])


@pytest.mark.parametrize("call", [dense, mlp])
def test_no_mesh(call):
    with pytest.raises(ValueError, match=r"needs a mesh.*jax.set_mesh"):
        call()


def test_a_mesh_with_other_axis_names_needs_a_resource():
    with (
        jax.set_mesh(Mesh(np.array(jax.devices()), ("model",))),
        pytest.raises(ValueError, match=r"\('model',\).*autocast"),
    ):
        dense()


def test_an_unknown_backend_in_the_environment(monkeypatch):
    monkeypatch.setenv("TE_CGEMM_BACKEND", "nccl")
    with jax.set_mesh(mesh_of(1, 2)), pytest.raises(ValueError, match="TE_CGEMM_BACKEND='nccl'"):
        dense(x=jnp.zeros((4, 8, 16)))


def test_a_flax_whose_nnx_does_not_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delattr("flax.nnx", raising=False)
    for name in ("te_cgemm.nnx", "te_cgemm._src.modules.nnx"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    with pytest.raises(ImportError, match=f'Upgrade Flax.*pip install "jax<{jax.__version__}"'):
        importlib.import_module("te_cgemm.nnx")
