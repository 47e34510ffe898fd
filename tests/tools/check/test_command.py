import itertools
import json
import sys
import time

import pytest
from jobs import CLI, SMALL_CHECK, SUPPORT


@pytest.mark.slow
@pytest.mark.optimized
def test_the_default_check_passes_on_four_cpu_processes(jobs):
    job = jobs.start(*CLI, "check", "--json").wait(400)
    report = json.loads(job.stdout)
    assert (job.status, report["ok"], report["platform"], report["processes"]) == (0, True, "cpu", 4)
    assert report["mesh"] == {"data": 2, "tensor_sequence": 2}
    backends = ["pipeline", "ring", "ring-bulk", "xla", "xla-early"]
    modelled = set(itertools.product(("pipeline", "ring", "xla"), backends))
    modelled -= {("pipeline", "ring"), ("pipeline", "ring-bulk"), ("ring", "pipeline")}
    same_forward = {"ring-bulk": "ring", "xla-early": "xla"}
    for name, products, tensors in [
        ("dense-all_gather-bfloat16", 1, 4),
        ("dense-reduce_scatter-bfloat16", 1, 4),
        ("layernorm_mlp-all_gather-reduce_scatter-bfloat16", 2, 8),
    ]:
        cases = [case for case in report["cases"] if case["name"] == name]
        assert [(case["backend"], len(case["errors"])) for case in cases[:5]] == [(name, tensors) for name in backends]
        assert cases[0]["tunings"][0][0]["pieces"] == (2 if name.startswith("dense-all_gather") else 4)
        for product in range(products):
            pairs = [case["backends"][product] for case in cases]
            assert {(same_forward.get(forward, forward), backward) for forward, backward in pairs} >= modelled
    assert all(1e-4 < error < case["limit"] for case in report["cases"] for error in case["errors"].values())
    assert "starting 4 process(es) on CPU" in job.stderr
    jobs.assert_nothing_left()


def test_one_wrong_process_fails_the_check_by_name(jobs):
    arguments = ["check", "--collective-type", "reduce_scatter", "--backend", "ring"]
    job = jobs.run(*CLI, "run", "-n", 4, SUPPORT / "faults.py", "one_rank_wrong", *arguments)
    assert job.status == 1
    assert "output of ring differs from the oracle" in job.stdout
    assert "worst on rank 2" in job.stdout
    assert "shard [2:4, 0:28, 0:160]; wrong on ranks [2]" in job.stdout
    assert job.stdout.count("FAILED: 0 of 1") == 1


@pytest.fixture
def two_gpus(jobs):
    """What a machine with GPUs shows to a JAX without CUDA support."""
    listing = jobs.folder / "nvidia-smi"
    listing.write_text("#!/bin/sh\necho 'GPU 0: Test (UUID: GPU-a)'; echo 'GPU 1: Test (UUID: GPU-b)'\n")
    listing.chmod(0o755)
    start = "from te_cgemm._src.hardware import gpus; gpus.jax_has_cuda = lambda: False;"
    start += "from te_cgemm.__main__ import main; main()"
    env = {"PATH": f"{jobs.folder}:{jobs.env['PATH']}", "JAX_PLATFORMS": None, "CUDA_VISIBLE_DEVICES": None}
    return lambda *arguments: jobs.run(sys.executable, "-c", start, *arguments, **env)


@pytest.mark.slow
def test_gpus_without_cuda_support_are_reported(two_gpus):
    job = two_gpus(*SMALL_CHECK, "-n", 1, "--num-devices-per-process", 3)
    report = json.loads(job.stdout)
    assert (job.status, report["mesh"]["tensor_sequence"]) == (0, 3)
    assert "Only CPUs" in report["warnings"][0]
    assert "jax[cuda13]" in report["warnings"][0]
    refused = two_gpus("check", "--platform", "gpu")
    assert (refused.status, "no CUDA support" in refused.stderr) == (2, True)


NONSENSE = {
    "check -n 0": "--num-processes",
    "check --tensor-parallel-size 3": "Give one of 1, 2, 4",
    "check --hidden-out 81": "multiple of the TP size, 2",
    "check --batch-size 3": "multiple of the DP size",
    "check --seq-len 100000000 --hidden-in 65536": "GiB of memory",
    "check -n 100000": "GiB of memory",
    "check --backend nccl": "--backend",
    "check --coordinator-address nowhere -n 2 --process-id 0": "HOST:PORT",
    "check --coordinator-address localhost:99999 -n 2 --process-id 0": "HOST:PORT",
    "check --coordinator-address localhost:2000 -n 2 --process-id 2": "from 0 to 1",
    "check --coordinator-address localhost:2000 -n 4 --process-id 0 --tensor-parallel-size 3": "does not divide",
    "check --process-id 1": "--num-processes",
    "check --coordinator-address localhost:2000 -n 2 --process-id 0 --local-device-ids 0,x": "distinct numbers",
    "check --timeout nan": "--timeout",
    "bench --model gpt -n 1 --seq-len 200000 --batch-size 1": "GiB of memory",
    "explain --target h100 --seq-len 1000000000000": "at most 2,147,483,647",
    "explain --target h100 --seq-len 1073741824 --hidden-in 1073741824": "TiB on each device",
    "explain --target h100 -n 1000000": "at most 16384",
    "explain --hlo a --tflops inf": "--tflops is inf",
    "explain --hlo a --max-exposed nan": "--max-exposed",
    "explain --hlo a --trace /dev/null/x": "--trace",
    "run -n 0 -m this": "1 or more",
    "run -n 2 absent.py": "no script absent.py",
    "run -n 2 --rdzv-backend c10d -m this": "No such option",
    "run -n 2 --nnodes 2 -m this": "--master-addr",
    "run -n 2 --nnodes 2 --node_rank 2 --master_addr localhost -m this": "from 0 to 1",
}


@pytest.mark.parametrize("arguments", NONSENSE)
def test_nonsense_is_refused_at_once(jobs, arguments):
    began = time.time()
    job = jobs.run(*CLI, *arguments.split(), COLUMNS="200", NO_COLOR="1")
    assert (job.status, job.stdout) == (2, "")
    assert NONSENSE[arguments] in job.stderr
    assert job.ended - began < 2


def test_a_usage_error_is_json_too(jobs):
    assert json.loads(jobs.run(*CLI, "check", "--json", "--batch-size", 3).stdout)["ok"] is False


@pytest.mark.parametrize("arguments", ["--help", "check --help", "run -n 2 -m this"])
def test_help_and_starting_ranks_import_no_jax(jobs, arguments):
    job = jobs.run(sys.executable, "-X", "importtime", "-m", "te_cgemm", *arguments.split())
    imported = {line.rsplit("|", 1)[-1].strip() for line in job.stderr.splitlines()}
    assert (job.status, "typer" in imported, imported & {"jax", "numpy"}) == (0, True, set())
