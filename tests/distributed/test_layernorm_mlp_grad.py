import pytest
from layers import mlp_layer

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    ("backend", "dtype", "norm_type", "activations"),
    [
        ("pipeline", "bfloat16", "rmsnorm", ("silu", "linear")),
        ("ring", "float32", "layernorm", ("silu", "linear")),
        ("ring-bulk", "bfloat16", "rmsnorm", ("gelu",)),
    ],
    ids=["pipeline", "ring", "ring-bulk"],
)
def test_all_gather_then_reduce_scatter(mesh, backend, dtype, norm_type, activations):
    mlp_layer(dtype=dtype, norm_type=norm_type, activations=activations).verify(mesh, backend)
