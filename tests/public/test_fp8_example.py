"""A small GPT trains in FP8 as it does in bfloat16, with microbatches, and with a restart on two processes."""

import re
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
from jobs import CLI, ROOT

pytestmark = pytest.mark.slow
TRAIN = ROOT / "examples/fp8/train.py"


@pytest.mark.optimized
def test_both_recipes_end_within_two_percent_of_bfloat16(jobs):
    (jobs.folder / "text").write_text("".join(topics.values()), encoding="utf-8")

    def losses(recipe, first, last):
        flags = ["--recipe", recipe, "--steps", last, "--checkpoints", recipe]
        # Two devices of one process compute the same, and far sooner.
        start = [*CLI, "run", "-n", 2] if first > 1 else [sys.executable]
        job = jobs.start(*start, TRAIN, "text", *flags, JAX_NUM_CPU_DEVICES=None if first > 1 else "2").wait(400)
        assert job.status == 0, job.text
        steps, values = np.array(re.findall(r"step (\d+) loss (\S+)", job.stdout), float).T
        assert list(steps) == list(range(first, last + 1))
        return values

    wide = losses("off", 1, 200)
    assert wide[-20:].mean() < wide[0] / 2
    # Only delayed scaling has a state for the restart to lose.
    for recipe, runs in {"current": [(1, 200)], "delayed": [(1, 180), (181, 200)]}.items():
        narrow = np.concatenate([losses(recipe, *steps) for steps in runs])
        print(recipe, narrow[-20:].mean(), "against", wide[-20:].mean())
        assert narrow[0] != wide[0]
        np.testing.assert_allclose(narrow[-20:], wide[-20:], rtol=0.02)


@pytest.mark.parametrize(("content", "cause"), [(b"short", "more than 32"), ("é".encode("utf-16") * 99, "not UTF-8")])
def test_a_file_that_is_no_text_is_refused(jobs, content, cause):
    (jobs.folder / "text").write_bytes(content)
    job = jobs.run(sys.executable, TRAIN, "text", COLUMNS="200")
    assert (job.status, cause in job.stderr) == (2, True), job.text


def test_ranks_share_a_pipe_and_another_recipes_checkpoint_is_refused(jobs):
    command = [TRAIN, ROOT / "README.md", "--recipe", "off", "--steps", 1]
    alone = jobs.run(sys.executable, *command)
    piped = [*CLI, "run", "-n", 2, TRAIN, "/dev/fd/3", *command[2:], "--checkpoints", "saved"]
    job = jobs.run("bash", "-c", 'exec "$@" 3< <(cat "$0")', command[1], *piped)
    assert job.status == 0, job.text
    assert float(job.stdout.split()[-1]) == pytest.approx(float(alone.stdout.split()[-1]), abs=2e-3)
    job = jobs.run(sys.executable, *command[:2], "--checkpoints", "saved", COLUMNS="400")
    assert (job.status, "Traceback" in job.stderr, "Give the --recipe" in job.stderr) == (2, False, True), job.text
