"""What contexts and the derivative rule promise, whatever the backend."""

import jax
import numpy as np
import pytest
from layers import AG, DP, LAST, TP, collectives_in, dense_layer, mesh_of, place, wrapped

import te_cgemm as te

pytestmark = pytest.mark.every_jax


def test_contexts_entered_inside_the_loss_hold_in_the_backward_pass():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("model",))
    layer = dense_layer(AG, batch=None, tp="model")

    def inside(function):
        def apply(named):
            with te.autocast(mesh_resource=te.MeshResource(tpsp_resource="model")), te.use_backend("xla"):
                return function(named)

        return jax.checkpoint(apply)

    assert "collective-permute" not in collectives_in(wrapped(layer, inside).verify(mesh, "ring"))


def test_the_backward_pass_keeps_nothing_gathered():
    mesh, layer = mesh_of(2, 2, fsdp=2), dense_layer(AG)
    x = place(layer.operands["x"], mesh, [(DP, "fsdp"), TP])
    kernel = place(layer.operands["kernel"], mesh, ["fsdp", TP])
    with jax.set_mesh(mesh):
        _, pull_back = jax.vjp(lambda x, k: te.dense(x, k, None, LAST, collective_op_set=AG), x, kernel)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) == x.nbytes + kernel.nbytes
