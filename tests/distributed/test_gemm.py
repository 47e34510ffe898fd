import jax
import numpy as np
import pytest
from layers import DP, OP_SETS, RS, TP, assert_close, dense_layer, normal, place

import te_cgemm as te

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize("backend", ["pipeline", "ring", "xla"])
@pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)
def test_gemm(mesh, op_set, backend):
    layer = dense_layer(op_set, dtype="bfloat16")
    operands = layer.placed(mesh)
    with jax.set_mesh(mesh), te.use_backend(backend):
        output = te.gemm(operands["x"], operands["kernel"], operands["bias"], collective_op=op_set.forward)
    assert not output.is_fully_addressable
    assert_close(output, layer.expected["output"], 2e-2)


@pytest.mark.parametrize("backend", ["pipeline", "xla"])
def test_reduce_scatter_of_large_chunks(mesh, backend):
    """The size at which `psum_scatter` between CPU processes goes wrong now and then on JAX 0.10.2."""
    x, kernel = normal(0, (2, 2048, 24)), normal(1, (24, 1024))
    operands, expected = (place(x, mesh, [DP, None, TP]), place(kernel, mesh, [TP])), x.astype(np.float64) @ kernel
    with jax.set_mesh(mesh), te.use_backend(backend), jax.default_matmul_precision("highest"):
        for _ in range(5):
            assert_close(te.gemm(*operands, collective_op=RS.forward), expected, 1e-5)
