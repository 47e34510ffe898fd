import jax
import pytest
from modelled import explained, tpsp_transfers

import te_cgemm as te
from te_cgemm._src.ops.linear.backends.pipeline import backend as pipeline

pytestmark = pytest.mark.h100


def test_only_an_mlps_first_gather_and_last_scatter_are_exposed():
    with te.use_backend("pipeline"):
        first, *between, last = tpsp_transfers(explained("layernorm_mlp", "llama3-70b", 1, 8, False))
    assert [(each.kind, each.is_meant_to_hide) for each in (first, last)] == [
        ("all-gather", False),
        ("reduce-scatter", False),
    ]
    # The second GEMM of the last piece is too short for the scatter before, so the first must have waited for it.
    assert [(each.is_meant_to_hide, each.hidden_fraction) for each in between] == [(True, 1)] * 6
    assert first.bytes == last.bytes == 7 * 128 * 8192 * 2


def test_without_its_fences_the_pipeline_is_found_out(monkeypatch):
    monkeypatch.setattr(pipeline, "fence", lambda values: values)
    jax.clear_caches()
    with te.use_backend("pipeline"), pytest.raises(AssertionError, match="No GEMM runs beside"):
        explained("layernorm_mlp", "llama3-70b", 1, 8, False).assert_overlapped()
    jax.clear_caches()
