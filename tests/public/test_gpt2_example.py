"""The example, on the real distilgpt2 and on a cut-down copy that trains quickly."""

import importlib
import json
import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jobs import CLI, ROOT, missing, wait_until
from layers import assert_close, mesh_of
from text import read_text

from te_cgemm.errors import UsageError
from te_cgemm.models.gpt import RULES, Gpt

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

FINETUNE = ROOT / "examples/gpt2/finetune.py"


@pytest.fixture(scope="module")
def pretrained():
    try:
        return importlib.import_module("pretrained")
    except ImportError:
        missing('the extra "examples"')


@pytest.fixture(scope="module")
def distilgpt2(pretrained):
    return pretrained.find("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def small(distilgpt2, tmp_path_factory):
    from safetensors.numpy import load_file, save_file

    folder, weights = tmp_path_factory.mktemp("small"), load_file(distilgpt2 / "model.safetensors")
    config = json.loads((distilgpt2 / "config.json").read_text()) | {"n_embd": 32, "n_head": 4, "n_layer": 2}
    cut = {name: a[tuple(slice(n // 24 if n % 768 == 0 else n) for n in a.shape)].copy() for name, a in weights.items()}
    save_file(cut, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_bytes((distilgpt2 / "tokenizer.json").read_bytes())
    return [
        FINETUNE,
        ROOT / "README.md",
        "--model",
        folder,
        "--batch-size",
        4,
        "--seq-len",
        16,
        "--learning-rate",
        1e-2,
    ]


def losses(job):
    assert job.status == 0, job.text
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)/\d+ loss (\S+)", job.stdout)}


def test_logits_match_those_of_transformers(pretrained, distilgpt2, jobs):
    python = os.environ.get("TEST_TRANSFORMERS_PYTHON") or missing(
        "a Python with transformers in TEST_TRANSFORMERS_PYTHON"
    )
    tokens = pretrained.tokenize(distilgpt2, read_text(ROOT / "README.md"))[:64].reshape(2, 32)
    script = f"""import numpy, torch, transformers
model = transformers.GPT2LMHeadModel.from_pretrained({str(distilgpt2)!r}).eval()
numpy.save("logits.npy", model(torch.tensor({tokens.tolist()})).logits.detach().numpy())"""
    assert (job := jobs.run(python, "-c", script)).status == 0, job.text
    shapes = pretrained.load_shapes(distilgpt2, batch=2)
    with jax.set_mesh(mesh_of(2, 2, fsdp=1)), nn.logical_axis_rules(RULES):
        logits = jax.jit(Gpt(shapes, dtype=jnp.float32).apply)(
            {"params": pretrained.load_params(distilgpt2, shapes)}, tokens
        )
    assert_close(np.asarray(logits)[..., : shapes.vocabulary], np.load(jobs.folder / "logits.npy"), 1e-4)


def test_a_run_killed_while_saving_resumes_on_another_mesh_and_follows_one_without_collectives(small, jobs):
    expected = losses(jobs.run(sys.executable, *small, "--steps", 8, "--no-collectives"))
    saving = [*small, "--steps", 8, "--checkpoints", "saved", "--save-every", 3]
    first = jobs.start(*CLI, "run", "-n", 4, *saving, "--tpsp", 2)
    wait_until(lambda: list(jobs.folder.glob("saved/6*tmp*")) or first.process.poll() is not None, 180)
    jobs.close()
    assert not (jobs.folder / "saved/6").exists()
    assert re.findall(r"loss (\S+)", first.stdout), first.text
    np.testing.assert_allclose(
        [float(x) for x in re.findall(r"loss (\S+)", first.stdout)][:6], list(expected.values())[:6], atol=2e-4
    )
    resumed = losses(jobs.run(*CLI, "run", "-n", 2, *saving, "--tpsp", 1, "--fsdp", 2))
    assert resumed == pytest.approx({step: expected[step] for step in range(4, 9)}, abs=2e-4)
    assert expected[8] < expected[1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_byte_order_marks_and_line_ends_change_nothing(tmp_path, encoding):
    (tmp_path / "text").write_text("naïve\nlines\n", encoding=encoding, newline="\r\n")
    assert read_text(tmp_path / "text") == "naïve\nlines\n"


@pytest.mark.parametrize(
    ("content", "message"), [(b"\xef\xbb\xbf\r\n", "is empty"), (b"na\xefve", "not UTF-8"), (b"a\0b\0", "not text")]
)
def test_a_file_that_is_no_text(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_text(tmp_path / "text")


def test_ranks_that_share_a_pipe_train_on_all_of_it_and_save_on_sigterm(small, jobs):
    expected = losses(jobs.run(sys.executable, *small, "--steps", 2))
    piped = [*CLI, "run", "-n", 2, small[0], "/dev/fd/3", *small[2:], "--steps", 10**6, "--checkpoints", "saved"]
    job = jobs.start("bash", "-c", 'exec "$@" --save-every 1000000 3< <(cat "$0")', small[1], *piped)
    wait_until(lambda: "step 2/" in job.stdout or job.process.poll() is not None, 180)
    job.process.terminate()
    assert job.wait().status == 143, job.text
    found = [float(loss) for loss in re.findall(r"loss (\S+)", job.stdout)]
    assert found[:2] == pytest.approx(list(expected.values()), abs=2e-4)
    assert [path.name for path in (jobs.folder / "saved").iterdir()] == [str(len(found))]

    for path in (jobs.folder / "saved").rglob("manifest.ocdbt"):
        path.write_bytes(b"damaged")
    job = jobs.run(sys.executable, *small, "--checkpoints", "saved")
    assert (job.status, "Traceback" in job.stderr, "remove it to resume" in job.stderr) == (2, False, True), job.text
