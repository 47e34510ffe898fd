import jax
import pytest

import te_cgemm as te

pytestmark = pytest.mark.every_jax
IS_RECENT = jax.__version_info__ >= (0, 11, 2)


@pytest.mark.parametrize("copy_engines", [False, True])
def test_permutes_get_communicators_of_their_own_only_where_that_cannot_hang(copy_engines):
    options = te.compiler_options(copy_engines=copy_engines)
    assert options.get("xla_gpu_collective_permute_connected_components", False) == IS_RECENT


@pytest.mark.parametrize(
    ("flags", "is_asked_for"),
    [
        ("", False),
        ("--xla_gpu_enable_nccl_comm_splitting=false", IS_RECENT),
        ("--xla_gpu_enable_nccl_comm_splitting=false --xla_gpu_enable_nccl_comm_splitting=true", False),
    ],
)
def test_a_second_stream_is_asked_for_only_if_nccl_would_use_it(flags, is_asked_for, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert ("xla_gpu_collective_domain_assignment" in te.compiler_options()) == is_asked_for
