import pytest
from modelled import explained, tpsp_transfers

import te_cgemm as te

pytestmark = pytest.mark.h100


@pytest.mark.parametrize(
    "recipe", [te.recipe.Float8CurrentScaling(), te.recipe.DelayedScaling()], ids=["current", "delayed"]
)
def test_fp8_halves_the_gathers_and_the_gemms_and_keeps_the_overlap(recipe):
    def gathered(explanation):
        return sum(
            each.bytes for each in tpsp_transfers(explanation) if each.phase == "forward" and "all_gather" in each.layer
        )

    with te.use_backend("ring"):
        wide = explained("layernorm_mlp", "llama3-70b", 1, 8, True)
        with te.autocast(True, recipe):
            narrow = explained("layernorm_mlp", "llama3-70b", 1, 8, True)
    narrow.assert_overlapped()
    assert 2 * gathered(narrow) == gathered(wide) > 0
    # An FP8 GEMM is priced at twice the rate, and the kernel gradients' float32 accumulators are as large as before.
    assert narrow.timeline.busy["gemm"] < 0.65 * wide.timeline.busy["gemm"]


def test_mxfp8_on_an_h100_raises():
    with (
        te.autocast(True, te.recipe.MXFP8BlockScaling()),
        pytest.raises(NotImplementedError, match="compute capability 10"),
    ):
        explained("dense-all_gather", "te", 1, 2, False)
