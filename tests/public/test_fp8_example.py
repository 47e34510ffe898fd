"""A small GPT trains in FP8 as it does in bfloat16, on two processes, with microbatches and a restart."""

import re
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
from jobs import CLI, ROOT

pytestmark = pytest.mark.slow
TRAIN = ROOT / "examples/fp8/train.py"


def test_both_recipes_end_within_two_percent_of_bfloat16(jobs):
    (jobs.folder / "text").write_text("".join(topics.values()), encoding="utf-8")

    def losses(recipe, first, last):
        job = jobs.run(
            *CLI, "run", "-n", 2, TRAIN, "text", "--recipe", recipe, "--steps", last, "--checkpoints", recipe
        )
        assert (job.status, "FP8 state is not" in job.stderr) == (0, False), job.text
        steps, values = np.array(re.findall(r"step (\d+) loss (\S+)", job.stdout), float).T
        assert list(steps) == list(range(first, last + 1))
        return values

    wide = losses("off", 1, 200)
    assert wide[-20:].mean() < wide[0] / 2
    for recipe in ("current", "delayed"):
        narrow = np.concatenate([losses(recipe, 1, 100), losses(recipe, 101, 200)])
        print(recipe, narrow[-20:].mean(), "against", wide[-20:].mean())
        assert narrow[0] != wide[0]
        np.testing.assert_allclose(narrow[-20:], wide[-20:], rtol=0.02)


@pytest.mark.parametrize(("content", "cause"), [(b"short", "more than 32"), ("é".encode("utf-16") * 99, "not UTF-8")])
def test_a_file_that_is_no_text_is_refused(jobs, content, cause):
    (jobs.folder / "text").write_bytes(content)
    job = jobs.run(sys.executable, TRAIN, "text", COLUMNS="200")
    assert (job.status, cause in job.stderr) == (2, True), job.text
