import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from layers import AG, dense_layer, mesh_of

import te_cgemm as te
from te_cgemm._src.core import winners
from te_cgemm._src.core.choice import label
from te_cgemm._src.tools.tune.layers import winner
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


def saved(call=CALL, backends=(("xla", "ring-bulk"),), **versions):
    entry = {"call": call, "backends": backends, "versions": winners.versions() | versions}
    return json.dumps({"format": 3, "winners": [entry]})


@pytest.mark.parametrize(
    ("text", "followed", "warning"),
    [
        ("\ufeff" + saved(), ("xla", "ring-bulk"), None),
        (saved(backends=[["auto", "auto"]]), ("pipeline", "pipeline"), None),
        (saved(backends=[["off", "off"]]), ("off", "off"), None),
        (saved(jax="0.9.0"), ("xla", "ring-bulk"), "followed, but were measured with te_cgemm"),
        (FORMAT_1, ("xla", "ring-bulk"), "measured with an earlier release"),
        (saved(CALL | {"device": "NVIDIA A100"}), ("pipeline", "pipeline"), "measured on NVIDIA A100, not on cpu"),
        (saved(CALL | {"tpsp": 2}), ("pipeline", "pipeline"), "match no call so far"),
    ],
    ids=["ours", "auto", "off", "other_jax", "format_1", "other_hardware", "other_sizes"],
)
def test_a_file_that_does_not_suit_the_job_says_so_once(tmp_path, monkeypatch, text, followed, warning):
    with warnings.catch_warnings(record=True, action="always") as said:
        assert decision(text, tmp_path / "winners", monkeypatch) == followed
    about_the_file = [str(record.message) for record in said if "saved winners" in str(record.message)]
    assert [warning in message for message in about_the_file] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FORMAT_1[:-9], "damaged"),
        ("[]", "not a file of"),
        (FORMAT_1.replace("xla", "x"), "damaged"),
        ('{"format": 4}', "later release"),
        (saved(backends=[["off", "ring"]]), "no backend 'off'"),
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
        "half_off",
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
    assert [best and label(best[0]) for best in found] == ["ring", "off", None]


def test_saves_at_the_same_time_lose_nothing(tmp_path):
    def save(number):
        call = {"products": [{"hidden": number}]}
        winners.save(tmp_path / "winners", [{"call": call, "backends": [["ring", "ring"]]}])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save, range(40)))
    assert (len(winners.read(tmp_path / "winners")), [path.name for path in tmp_path.iterdir()]) == (40, ["winners"])
