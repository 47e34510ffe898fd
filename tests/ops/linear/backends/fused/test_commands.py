import json
import time

import pytest
from jobs import CLI

pytestmark = pytest.mark.interpreter


def test_check_interprets_the_kernels_on_four_processes_in_under_five_minutes(jobs):
    began = time.time()
    job = jobs.start(*CLI, "check", "--backend", "fused", "--json").wait(600)
    report = json.loads(job.stdout)
    assert (job.status, report["processes"]) == (0, 4), job.text
    assert [(case["backend"], case["peers"], len(case["errors"])) for case in report["cases"]] == [
        ("fused", {"fused": "interpreted"}, tensors) for tensors in (4, 4, 8)
    ]
    assert all(1e-4 < error < case["limit"] for case in report["cases"] for error in case["errors"].values())
    assert "A CPU interpreted the kernels" in report["warnings"][0]
    assert job.ended - began < 300
    jobs.assert_nothing_left()


def test_the_single_gpu_benchmark_sets_a_loopback_link_beside_the_gemm(jobs):
    sizes = ["--tensor-parallel-size", 2, "--batch-size", 1, "--seq-len", 64, "--hidden-in", 64, "--hidden-out", 128]
    flags = ["--collective-type", "all_gather", "--backend", "fused", "--link-gbps", 2, "--rounds", 1, "--json"]
    job = jobs.run(*CLI, "bench", "--single-gpu", *sizes, *flags)
    assert job.status == 0, job.text
    for case, chunks in zip(json.loads(job.stdout)["cases"], (1, 3), strict=True):
        gemm, fused = case["candidates"]
        assert fused["link_seconds"] == chunks * 32 * 64 * 2 / 2e9
        assert fused["over_limit"] == fused["seconds"] / max(gemm["seconds"], fused["link_seconds"])
