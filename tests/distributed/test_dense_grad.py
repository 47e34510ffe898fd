import jax
import jax.numpy as jnp
import pytest
from layers import AG, LAST, NONE, OP_SETS, dense_layer

import te_cgemm as te

pytestmark = pytest.mark.ranks
each_op = pytest.mark.parametrize("op_set", OP_SETS.values(), ids=OP_SETS)


@each_op
@pytest.mark.parametrize(
    ("backend", "dtype"), [("pipeline", "float32"), ("ring", "float32"), ("ring-bulk", "bfloat16"), ("xla", "float16")]
)
def test_dense_gradients(mesh, op_set, backend, dtype):
    dense_layer(op_set, dtype=dtype).verify(mesh, backend)


@each_op
@pytest.mark.parametrize("backend", ["pipeline", "ring"])
def test_a_sequence_that_tpsp_does_not_divide(op_set, backend):
    dense_layer(op_set, tokens=(2, 7)).verify(te.make_mesh(explicit=True), backend)


def test_check_gradients_tells_all_ranks_that_one_is_wrong_after_all_gather():
    mesh, last = te.make_mesh(), jax.process_count() - 1

    def layer(op_set, error=0.0):
        def skew(y):
            return jnp.where(jax.lax.axis_index("tensor_sequence") == mesh.size - 1, y * (1 + error), y)

        spec = jax.P(None, None, "tensor_sequence")
        return lambda x, kernel: jax.shard_map(skew, in_specs=spec, out_specs=spec)(
            te.dense(x, kernel, None, LAST, collective_op_set=op_set)
        )

    operands = dense_layer(AG).placed(mesh)
    with jax.set_mesh(mesh):
        assert te.check_gradients(layer(AG), layer(NONE), operands["x"], operands["kernel"])["d_kernel"] < 1e-5
        with pytest.raises(AssertionError, match=rf"d_kernel .* worst on rank {last},.* wrong on ranks \[{last}\]"):
            te.check_gradients(layer(AG, 1e-3), layer(NONE), operands["x"], operands["kernel"])
