import pytest
from modelled import LAYERS, assert_half_hidden, explained, tpsp_transfers

from te_cgemm.models.shapes import PRESETS

pytestmark = pytest.mark.h100


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both"])
@pytest.mark.parametrize("name", LAYERS)
def test_auto_hides_every_transfer_and_meets_its_targets(name, backward):
    *layer, forward_target, both_target = LAYERS[name]
    ours, plain = explained(*layer, backward), explained(*layer, backward, collective=False)
    assert all(each.hidden_behind for each in tpsp_transfers(ours))
    assert plain.seconds / ours.seconds >= (both_target if backward else forward_target)
    assert ours.memory["temporary_bytes"] <= plain.memory["temporary_bytes"]
    assert not ours.timeline.unpriced
    assert_half_hidden(name, ours)
    assert min(each.hidden_fraction for each in tpsp_transfers(ours)) >= 0.5


@pytest.mark.parametrize("tpsp", [2, 4, 8])
@pytest.mark.parametrize(
    ("kind", "preset"),
    [
        ("layernorm_mlp", "gpt2"),
        ("layernorm_mlp", "llama3-8b"),
        ("dense-all_gather", "gpt2"),
        ("dense-reduce_scatter", "llama3-8b"),
    ],
)
def test_auto_is_never_slower_than_plain_xla(kind, preset, tpsp):
    for backward in (False, True):
        assert (
            explained(kind, preset, 1, tpsp, backward).seconds
            <= explained(kind, preset, 1, tpsp, backward, False).seconds
        )


def test_auto_says_why_it_leaves_a_small_layer_to_xla():
    (decision,) = explained("dense-all_gather", "tiny", 1, 8, False).decisions
    assert (decision["forward"], "would gain nothing" in decision["reason"]) == ("xla", True)


@pytest.mark.parametrize(("devices", "published"), [(2, 147e-6), (4, 290e-6), (8, 565e-6)])
def test_the_calibration_still_gives_the_times_that_it_was_fitted_to(devices, published):
    """This guards the figures against a slip. It says nothing of how well the model predicts other times."""
    shapes = PRESETS["te"].overridden(batch=1, sequence=1024 * devices, hidden=4096, ffn=4096 * devices)
    assert explained("dense-all_gather", shapes, 1, devices, False, False, dtype="float16").seconds == pytest.approx(
        published, rel=0.1
    )
