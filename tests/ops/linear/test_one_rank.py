import pytest
from layers import mesh_of

import te_cgemm as te
from te_cgemm._src.ops.linear.workload import LinearWorkload
from te_cgemm.models.shapes import Shapes


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("backend", ["pipeline", "ring", "ring-bulk"])
def test_both_sides_of_the_single_gpu_cost_do_all_of_one_ranks_arithmetic(backend, backward):
    """With no real transfers the chunks are alike, and XLA would flatter us if it computed one for all."""
    layer = LinearWorkload(
        "layernorm_mlp", Shapes(512, 2048, 1, 1024), "float32", mesh_of(1, 4).abstract_mesh, backward
    )
    share = layer.one_rank()
    with te.use_backend(backend):
        whole, ours = (call.func.cost_analysis()["flops"] for call in (share.whole_gemms(), share.compile(1e9)))
    assert whole == pytest.approx(layer.flops / 4, rel=0.001)
    assert ours == pytest.approx(whole, rel=0.02)
