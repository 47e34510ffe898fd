import contextlib

import jax
import pytest
from layers import AG, dense_layer, mesh_of

import te_cgemm as te
from te_cgemm._src.backends.te import job
from te_cgemm._src.backends.work import Step, Work
from te_cgemm._src.selection.cost import seconds_of


@pytest.mark.parametrize("name", ["auto", "te"])
def test_choosing_sets_up_no_job_for_te(name, monkeypatch):
    monkeypatch.setattr(job, "_job", None)
    layer = dense_layer(AG)
    with jax.set_mesh(mesh_of(1, 2)), te.use_backend(name), contextlib.suppress(NotImplementedError):
        jax.eval_shape(layer.step, layer.operands)
    assert job._job is None


def test_steps_priced_by_hand():
    hardware = te.Hardware(flops=10, memory_bandwidth=2, link_bandwidth=1, kernel_latency=1, transfer_latency=2)
    gemm, copy = Work(traffic=4, flops=50), Work(traffic=6)
    assert seconds_of([Step([gemm, copy])], hardware) == 6 + 4
    assert seconds_of([Step([gemm], sent=3), Step([gemm], sent=9), Step([], sent=1)], hardware) == 6 + 11 + 3
