"""What users stored with a release still opens. released/write.py records a release."""

import json
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
import write
from flax import nnx, serialization
from jobs import CLI

import te_cgemm as te
from te_cgemm import winners


def each_release_with(file):
    paths = sorted(Path(write.__file__).parent.glob(f"*/{file}"))
    return pytest.mark.parametrize("release", paths, ids=lambda path: path.parent.name)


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
    report = jobs.run(*CLI, "explain", *write.LAYER.split(), "--json", TE_CGEMM_WINNERS=str(path)).stdout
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


def things_that_users_pickle():
    with te.autocast(True, write.RECIPE):
        quantizers = te.QuantizerFactory.create_set(fp8_recipe=write.RECIPE)
        states = [nnx.state(twin) for name, (_, twin) in write.models().items() if name != "moe"]
    states.append(nnx.state(te.nnx.MoEBlock(8, intermediate_size=4, rngs=nnx.Rngs(0))))
    settings = te.recipe.MXFP8BlockScaling(), te.noop_collective_op_set, te.MeshResource("data"), te.Hardware()
    return [quantizers, *states, write.hooks(), *settings]


def test_new_pickles_name_only_public_modules():
    for thing in things_that_users_pickle():
        stored = pickle.dumps(thing)
        assert b"te_cgemm._src" not in stored, re.findall(rb"te_cgemm\._src[\w.]*", stored)
        assert jax.tree.structure(pickle.loads(stored)) == jax.tree.structure(thing)


@each_release_with("quantizers.pickle")
def test_pickles_open_in_a_process_that_has_imported_nothing(release, jobs):
    script = "import pickle, sys; [pickle.load(open(path, 'rb')) for path in sys.argv[1:]]"
    job = jobs.run(sys.executable, "-c", script, *sorted(release.parent.glob("*.pickle")))
    assert job.status == 0, job.text
