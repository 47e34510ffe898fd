"""What a release offered, and what users stored with it, keeps working. released/write.py records a release."""

import json
import pickle
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import jax
import numpy as np
import pytest
import write
from flax import nnx, serialization
from jobs import CLI

from te_cgemm import winners


def each_release_with(file):
    paths = sorted(Path(write.__file__).parent.glob(f"*/{file}"))
    return pytest.mark.parametrize("release", paths, ids=lambda path: path.parent.name)


# Each has its upgrade step in CHANGELOG.md.
CHANGED = {"te_cgemm.shard_batches(: prefetch KEYWORD_ONLY 2)": "te_cgemm.shard_batches(: prefetch KEYWORD_ONLY 0)"}


def lost(release, part, found):
    return sorted({CHANGED.get(line, line) for line in json.loads(release.read_text())[part]} - set(found))


@each_release_with("surface.json")
def test_names_keep_their_arguments_order_and_defaults(release):
    found = list(write.names())
    assert not lost(release, "names", found)
    known = {line.partition("(")[0] for line in json.loads(release.read_text())["names"]}
    added = set(found) - set(json.loads(release.read_text())["names"])
    assert not [line for line in added if line.partition("(")[0] in known and line.endswith(" required)")]


@each_release_with("surface.json")
def test_flags_keep_their_spellings_choices_and_defaults(release):
    assert not lost(release, "flags", write.flags())


@pytest.mark.slow
@pytest.mark.parametrize("report", write.REPORTS)
@each_release_with("surface.json")
def test_reports_keep_their_fields(release, report, jobs):
    job = jobs.run(*CLI, *write.REPORTS[report].split(), "--json")
    assert job.status == 0, job.text
    # bench gives this figure only if the plain layer happens to be slower than its GEMMs.
    optional = {".cases[].candidates[].overlap_efficiency"}
    if not any(distributions(name="jax-cuda13-plugin")):  # doctor lists what is installed.
        optional.add(".versions.jax-cuda13-plugin")
    assert not lost(release, report, write.fields(json.loads(job.stdout)) | optional)


@pytest.mark.parametrize("name", ["linen", "nnx", "quantizers"])
@each_release_with("next-step.msgpack")
def test_stored_parameters_and_fp8_state_give_the_same_next_step(release, name):
    if name == "linen":
        template = write.in_fp8_on_two_devices(write.new_linen_variables)
        state = serialization.msgpack_restore(release.with_name("linen.msgpack").read_bytes())
        assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, template)
    else:
        state = pickle.loads(release.with_name(f"{name}.pickle").read_bytes())
    step = {"linen": write.linen_step, "nnx": write.nnx_step, "quantizers": write.dense_step}[name]
    expected = serialization.msgpack_restore(release.with_name("next-step.msgpack").read_bytes())[name]
    for ours, theirs in zip(jax.tree.leaves(write.in_fp8_on_two_devices(step, state)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@each_release_with("winners.json")
def test_saved_winners_are_followed_and_survive_another_save(release, jobs):
    (path := jobs.folder / "old.json").write_bytes(release.with_name("winners.json").read_bytes())
    (stored,) = json.loads(path.read_text())["winners"]
    report = jobs.run(*CLI, *write.REPORTS["explain"].split(), "--json", TE_CGEMM_WINNERS=str(path)).stdout
    (layer,) = json.loads(report)["layers"]
    assert ([[layer["forward"], layer["backward"]]], layer["reason"]) == (
        stored["backends"],
        "the winner of a saved benchmark",
    )
    winners.save(path, [other := stored | {"call": stored["call"] | {"devices": 64}}])
    assert winners.read(path) == [stored, other]


@each_release_with("models.pickle")
@pytest.mark.parametrize(("name", "limit"), [("mlp", 0.15), ("hooked", 0.15), ("moe", 1e-5)])
def test_trees_that_were_stored_under_the_default_recipe_open_whole(release, name, limit):
    """The default has since changed, so FP8 rounds otherwise."""
    trees, expected = pickle.loads(release.read_bytes())[name]
    new = write.by_default_on_two_devices(write.new_trees, name)
    assert jax.tree.map(np.shape, trees[0]) == jax.tree.map(np.shape, new[0])
    assert jax.tree.map(np.shape, nnx.to_pure_dict(trees[1])) == jax.tree.map(np.shape, nnx.to_pure_dict(new[1]))
    actual = write.by_default_on_two_devices(partial(write.outputs_of, trees), name)
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < limit * np.linalg.norm(theirs)


@each_release_with("models.pickle")
def test_pickled_hooks_open(release):
    assert pickle.loads(release.read_bytes())["hooks"] == write.hooks()
