"""The manual's few lines for each published mixture, against that model's own block in `transformers`."""

import os

import jax
import numpy as np
import pytest
from jobs import ROOT, SUPPORT, Jobs, missing
from layers import assert_close
from manual import script_of
from mixtures import mesh_with

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    python = os.environ.get("TEST_TRANSFORMERS_PYTHON") or missing("transformers, in TEST_TRANSFORMERS_PYTHON")
    jobs = Jobs(tmp_path_factory.mktemp("mixtures"))
    assert (job := jobs.run(python, SUPPORT / "transformers_mixture.py")).status == 0, job.text
    return jobs.folder


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4"])
def test_the_same_weights_give_the_same_output_and_gradients(folder, name):
    exec(script_of(ROOT / "docs/routers.md"), functions := {})
    saved = dict(np.load(folder / f"{name}.npz"))
    weights, expected = ({key[2:]: array for key, array in saved.items() if key[:2] == kind} for kind in ("w:", "d:"))

    @jax.jit
    def step(x, weights):
        y, pull_back = jax.vjp(functions[name], x, weights)
        return y, *pull_back(saved["cotangent"])

    with jax.set_mesh(mesh_with(fsdp=2, ep=4)):
        y, dx, gradients = step(saved["x"], weights)
    assert len(expected) >= 3
    for key, right in (expected | {"y": saved["y"], "dx": saved["dx"]}).items():
        assert_close((gradients | {"y": y, "dx": dx})[key], right, 2e-5, key)
