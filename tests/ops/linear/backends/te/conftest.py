"""Against the real Transformer Engine, on CPU. `.ci/install-te` builds the environment."""

import importlib.util
import os

import jax
import jax.numpy as jnp
import pytest

from te_cgemm._src.ops.linear.backends.te import job, limits

os.environ["NVTE_JAX_CUSTOM_CALLS"] = "false"
if importlib.util.find_spec("transformer_engine") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture
def blackwell(monkeypatch):
    """Answer TE's questions about the GPU, and give it a block-scaled matmul that runs on CPU."""
    import te_on_cpu

    def scaled_matmul(lhs, rhs, lhs_scales, rhs_scales, preferred_element_type):
        a, b = (
            x.astype(float) * jnp.repeat(s.astype(float), 32, -1) for x, s in ((lhs, lhs_scales), (rhs, rhs_scales))
        )
        return jnp.einsum("bmk,bnk->bmn", a, b).astype(preferred_element_type)

    te_on_cpu.answer_as_a_gpu(monkeypatch.setattr, 100)
    monkeypatch.setattr(jax.nn, "scaled_matmul", scaled_matmul)


@pytest.fixture(scope="module")
def as_ranks():
    """`as_ranks(mesh)` begins a job in which each device of this one process stands for a rank with an H100,
    and in which the user has called `collective_gemm_bootstrap`."""
    import te_on_cpu

    with pytest.MonkeyPatch.context() as patch:
        te_on_cpu.answer_as_a_gpu(patch.setattr, 90)
        patch.setenv("NVTE_JAX_CUSTOM_CALLS", "true")
        patch.setattr(limits, "rank_of", lambda device: device.id)
        patch.setattr(job, "_started_by_other_code", lambda: False)
        patch.setattr(job, "start", lambda tpsp: None)
        patch.setattr(te_on_cpu, "communicators", ["started"])

        def begin(mesh):
            patch.setattr(job, "_job", job.Job([], ["host"] * mesh.size, options={"use_ce": True}))
            return mesh

        yield begin
