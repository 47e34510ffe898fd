import re

import numpy as np
import pytest
from jobs import CLI, ROOT


@pytest.mark.slow
def test_on_real_processes_the_bias_evens_out_the_load_of_the_real_tokens(jobs):
    job = jobs.run(*CLI, "run", "-n", 2, ROOT / "examples/moe/train.py")
    assert job.status == 0, job.text
    loss, tokens, busiest = np.array(re.findall(r"loss (\S+): (\d+) tokens.* has (\S+) times", job.stdout), float).T
    assert (len(loss), loss[-1] < loss[0] / 4, tokens.max() < 0.8 * 16 * 32) == (150, True, True)
    assert busiest[-20:].mean() < 1.6 < 3 < busiest[0], busiest
