"""A private name of JAX that goes away breaks only what needs it."""

import sys

import numpy as np
import pytest
from jobs import SUPPORT

import te_cgemm as te
from te_cgemm._src.compat import meshes

SCRIPT = """
import sys, jax, te_cgemm as te
from layers import AG, dense_layer
from te_cgemm._src.compat import private
real = private.pkgutil.resolve_name
private.pkgutil = type("", (), {"resolve_name": lambda name: real(name + "_gone" * name.endswith(sys.argv[1]))})
layer = dense_layer(AG, dtype="bfloat16")
layer.verify(te.make_mesh(), "auto")
te.flax.MoEBlock
for name in ("te", "fused"):
    try:
        layer.verify(te.make_mesh(), name)
    except NotImplementedError as refusal:
        print(refusal)
"""


@pytest.mark.parametrize("name", ["prim_requires_devices_during_lowering", "get_concrete_mesh"])
def test_the_backends_that_need_it_refuse_and_the_others_run(jobs, name):
    job = jobs.run(sys.executable, "-c", SCRIPT, name, JAX_NUM_CPU_DEVICES="2", PYTHONPATH=str(SUPPORT))
    assert job.status == 0, job.text
    assert job.stdout.count(f":{name}; install a JAX that") == 2


def test_layers_outlive_the_deprecated_mesh_context(monkeypatch):
    monkeypatch.setattr(meshes, "LEGACY_MESH", "mesh:gone")
    assert te.dense(np.ones((2, 3)), np.ones((3, 1))).tolist() == [[3], [3]]
