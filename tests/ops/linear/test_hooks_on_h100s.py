"""Hooks add no work to a model that has none, in long contexts and in sampling too. Times are modelled."""

import pytest
from hooked import FFN, HIDDEN, beside_unhooked

pytestmark = pytest.mark.h100
REMARK = "Nothing splits the residual by sequence"


@pytest.mark.parametrize("stored", [None, "cp"])
def test_under_context_parallelism_a_device_does_only_its_share(stored):
    report = beside_unhooked(4, (1, 131072), (None, ("cp", "tp")), stored, backward=True)
    assert report.flops == 2 * 2 * 6 * 131072 * HIDDEN * FFN // 32 <= report.plain.flops
    assert (report.speedup >= 0.99, REMARK in str(report)) == (True, False)


# A still larger prefill is slower with hooks. It is a missed target among the published figures.
@pytest.mark.parametrize("tokens", [(64, 1), (256, 8), (16, 256), (1, 8192)], ids=str)
def test_a_sampler_whose_residual_is_whole_is_no_slower_and_is_told_why_it_gains_little(tokens):
    report = beside_unhooked(1, tokens, ())
    assert report.flops == report.plain.flops
    assert report.timeline.link_bytes <= report.plain.timeline.link_bytes
    assert (report.speedup >= 0.99, REMARK in str(report), "your baseline" in str(report)) == (True, True, True)


def test_a_residual_that_is_split_gains():
    report = beside_unhooked(1, (1, 8192), (None, "tp"))
    assert (report.speedup > 1.05, REMARK in str(report)) == (True, False)
