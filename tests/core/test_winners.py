import json
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from layers import AG, dense_layer, mesh_of

import te_cgemm as te
from te_cgemm._src.core import winners
from te_cgemm._src.tools.bench.layers import winner
from te_cgemm.errors import UsageError

PRODUCT = {"op": "all_gather", "tokens_per_chunk": 12, "hidden": 48, "features": 18}
CALL = {"device": "cpu", "devices": 8, "tpsp": 4, "dtype": "float32", "products": [PRODUCT]}
FORMAT_1 = json.dumps({"format": 1, "winners": [{"call": CALL, "backends": [["xla", "ring-bulk"]], "seconds": 1.0}]})


def tuned(backend, tuning):
    entry = {"call": CALL, "backends": [[backend, "xla"]], "tunings": [[tuning, {}]]}
    return json.dumps({"format": 2, "winners": [entry]})


def decision(text, path, monkeypatch):
    path.write_text(text, encoding="utf-8")
    monkeypatch.setenv("TE_CGEMM_WINNERS", str(path))
    mesh, layer = mesh_of(2, 4), dense_layer(AG)
    layer.verify(mesh, "auto")
    with jax.set_mesh(mesh):
        (chosen,) = te.explain(layer.step, layer.placed(mesh)).decisions
    return chosen["forward"], chosen["backward"]


def test_auto_follows_a_winner_of_this_hardware_only(tmp_path, monkeypatch):
    assert decision("\ufeff" + FORMAT_1, tmp_path / "ours", monkeypatch) == ("xla", "ring-bulk")
    assert decision(FORMAT_1.replace("cpu", "NVIDIA A100"), tmp_path / "theirs", monkeypatch) == (
        "pipeline",
        "pipeline",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:-9], "damaged"),
        ("[]", "not a file of"),
        (FORMAT_1.replace("xla", "x"), "damaged"),
        ('{"format": 3}', "later release"),
        (tuned("fused", {"stages": 8}), "entry 1: 8 stages of 256 tokens do not fit"),
        (tuned("fused", {"warps": 4}), "has no setting 'warps'"),
        (tuned("ring", {"stages": 3}), "ring has no settings"),
        (tuned("pipeline", {"stages": 3}), "pipeline has no setting 'stages'"),
        (tuned("pipeline", {"pieces": 0}), "pieces is 0, and must be a whole number from 1 to 16"),
        (tuned("pipeline", {"first": "33"}), "first is '33'"),
    ],
    ids=[
        "cut_short",
        "foreign",
        "unknown_backend",
        "newer",
        "tiles_too_large",
        "unknown_setting",
        "settings_for_the_ring",
        "unknown_cut",
        "no_pieces",
        "size_as_text",
    ],
)
def test_a_bad_file_is_an_error_and_is_not_overwritten(tmp_path, monkeypatch, text, message):
    with pytest.raises(UsageError, match=message):
        decision(text, tmp_path / "bad", monkeypatch)
    with pytest.raises(UsageError, match=message):
        winners.save(tmp_path / "bad", [])
    assert (tmp_path / "bad").read_text() == text


def test_a_saved_winner_that_cannot_run_here_gives_a_warning(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="not fused, because .*its peers would be interpreted"):
        assert decision(tuned("fused", {"stages": 4}), tmp_path / "ours", monkeypatch) == ("pipeline", "pipeline")


def test_saving_replaces_the_same_call_and_keeps_others(tmp_path):
    (path := tmp_path / "winners").write_text(FORMAT_1)
    other = {"call": CALL | {"tpsp": 2}, "backends": [["ring", "ring"]]}
    winners.save(path, [other])
    winners.save(path, [other | {"call": CALL}])
    assert winners.read(path) == [other | {"call": CALL}, other]
    assert list(tmp_path.iterdir()) == [path]


def test_the_winner_is_the_fastest_within_the_memory_budget():
    rows = [
        {"name": "gemm alone", "seconds": 1},
        {"name": "ring", "seconds": 2, "temporary_bytes": 9, "backends": [["ring", "ring"]]},
        {"name": "plain", "seconds": 3, "temporary_bytes": 5},
        {"name": "ring-bulk", "wrong": ["d_x"]},
    ]
    found = [winner({"call": CALL, "candidates": rows}, budget) for budget in (None, 8, 4)]
    assert [each and each["backends"] for each in found] == [[["ring", "ring"]], [["xla", "xla"]], None]


def test_saves_at_the_same_time_lose_nothing(tmp_path):
    def save(number):
        call = {"products": [{"hidden": number}]}
        winners.save(tmp_path / "winners", [{"call": call, "backends": [["ring", "ring"]]}])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(40)))
    assert (len(winners.read(tmp_path / "winners")), [path.name for path in tmp_path.iterdir()]) == (40, ["winners"])
