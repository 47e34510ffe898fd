"""The backend "te" on real processes: agreement, bootstrap, and the commands."""

import json
import socket
import sys
from pathlib import Path

import pytest
from jobs import CLI, SUPPORT
from manual import GUIDE, before_and_after, blocks

pytestmark = pytest.mark.te

ON_CPU = SUPPORT / "te_on_cpu.py"
ENV = {"NVTE_JAX_CUSTOM_CALLS": None, "PYTHONPATH": str(SUPPORT)}
PRELUDE = """
import json, os, pathlib, jax, te_on_cpu, te_cgemm as te
from layers import AG, dense_layer
from te_cgemm._src.core.decisions import recording_decisions
from te_cgemm._src.ops.linear.backends.te import job
te_on_cpu.answer_as_a_gpu(setattr, 90)
def report():
    if not job.is_asked_for():
        te.collective_gemm_bootstrap()
    with recording_decisions() as decisions:
        dense_layer(AG, dtype="bfloat16").verify(te.make_mesh(-1, 2), "auto")
    found = [decisions[0].forward, decisions[0].reason, te_on_cpu.communicators]
    pathlib.Path(f"rank{jax.process_index()}").write_text(json.dumps(found))
"""


def reports(jobs, count, script):
    (jobs.folder / "script.py").write_text(PRELUDE + script)
    job = jobs.run(*CLI, "run", "-n", count, "script.py", **ENV)
    assert job.status == 0, job.text
    return [json.loads((jobs.folder / f"rank{rank}").read_text()) for rank in range(count)]


def test_check_proves_te_on_four_ranks(jobs):
    job = jobs.start(*CLI, "run", "-n", 4, ON_CPU, "check", "--backend", "te", "--json", **ENV).wait(400)
    assert job.status == 0, job.text
    cases = json.loads(job.stdout.replace("[rank 0] ", ""))["cases"]
    assert [case["ok"] for case in cases if case["backend"] == "te"] == [True] * 3


def test_bench_times_te_beside_the_others(jobs):
    job = jobs.run(*CLI, "run", "-n", 2, ON_CPU, "bench", "--collective-type", "all_gather", "--rounds", 1, **ENV)
    assert job.status == 0, job.text
    assert job.stdout.count(" te  ") == 2


def test_te_starts_once_with_our_ranks_its_options_and_a_private_folder_for_each_group(jobs):
    script = "te.initialize(); te.collective_gemm_bootstrap(num_max_streams=5, use_ce=False); report(); report()"
    script += "; assert int(os.environ['UB_TIMEOUT']) > 10**6"
    found = reports(jobs, 4, script)
    assert [backend for backend, _, _ in found] == ["te"] * 4
    assert [[call[:-1] for call in calls] for _, _, calls in found] == [
        [[4, 1, rank, 2, 5, 0, 0, 2, False, False, False]] for rank in range(4)
    ]
    folders = [calls[0][-1] for _, _, calls in found]
    assert folders[0] == folders[1] != folders[2] == folders[3]
    assert not any(Path(folder).exists() for folder in folders)


def test_a_second_job_on_the_host_is_refused_on_all_ranks(jobs):
    (jobs.folder / "script.py").write_text(PRELUDE + "te.initialize(); report()")
    with socket.socket(socket.AF_UNIX) as other_job:
        other_job.bind("\0te_cgemm-userbuffers")
        job = jobs.run(*CLI, "run", "-n", 2, "script.py", **ENV)
    assert job.status == 1
    assert all(f"[rank {rank}] NotImplementedError: Another job" in job.stderr for rank in (0, 1)), job.text


def test_one_rank_without_nvlink_puts_all_on_the_pipeline(jobs):
    script = """
job._device_problems = lambda: ["there is no NVLink"] * (jax.process_index() == 1)
te.initialize(); report()"""
    for backend, reason, communicators in reports(jobs, 2, script):
        assert (backend, communicators) == ("pipeline", [])
        assert "on rank 1, there is no NVLink" in reason


def test_a_te_that_other_code_has_started_is_left_alone(jobs):
    found = reports(jobs, 2, "te.initialize(); te_on_cpu.communicators.append('theirs'); report()")
    assert all(backend == "pipeline" and "TE's own collective_gemm_bootstrap" in reason for backend, reason, _ in found)


@pytest.mark.parametrize(
    ("ranks", "env", "reason"),
    [
        (["-m", "te_cgemm"], {}, "JAX runs on CPU"),
        (
            ["-m", "te_cgemm"],
            {"PYTHONPATH": "broken"},
            "installed but does not load (OSError: libcudnn.so.9 is missing)",
        ),
        ([ON_CPU], {"NVTE_JAX_CUSTOM_CALLS": "false"}, "turns TE's GemmPrimitive off"),
    ],
    ids=["cpu", "broken", "turned_off"],
)
def test_asked_for_by_name_it_never_falls_back(jobs, ranks, env, reason):
    (jobs.folder / "broken").mkdir()
    (jobs.folder / "broken/transformer_engine.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    job = jobs.run(*CLI, "run", "-n", 2, *ranks, "check", "--backend", "te", **ENV | env)
    assert (job.status, reason in " ".join(job.stderr.split())) == (2, True), job.text
    if "PYTHONPATH" in env:
        assert reason in json.loads(jobs.run(*CLI, "doctor", "--json", **env).stdout)["backends"]["te"]["reason"]


def test_several_devices_in_a_process_are_refused_by_both(jobs):
    script = (
        PRELUDE
        + """
jax.config.update("jax_num_cpu_devices", 2)
report()
te_on_cpu.gemm.collective_gemm_bootstrap(2, 2, 0, 2)"""
    )
    job = jobs.run(sys.executable, "-c", script, **ENV)
    assert "one device for each process, not 2" in (jobs.folder / "rank0").read_text()
    assert "Only single device per process" in job.stderr


def test_importing_and_using_te_cgemm_on_cpu_does_not_import_te(jobs):
    script = """
import sys, jax, te_cgemm as te
from layers import AG, dense_layer
jax.config.update("jax_num_cpu_devices", 2)
[getattr(te, name) for name in dir(te)], dense_layer(AG).verify(te.make_mesh(), "auto")
sys.exit("transformer_engine" in sys.modules)"""
    assert (job := jobs.run(sys.executable, "-c", script, **ENV)).status == 0, job.text


def test_the_guides_change_of_imports_leaves_the_result_as_it_was(jobs):
    job = jobs.run(sys.executable, "-c", before_and_after(blocks(GUIDE, "diff")[3]), JAX_NUM_CPU_DEVICES="8")
    assert job.status == 0, job.text


def test_by_name_in_a_job_that_was_never_surveyed_all_ranks_learn_of_one_ranks_problem(jobs):
    script = """
from te_cgemm._src.ops.linear.backends.te.backend import TeRuntime
TeRuntime.join_job = lambda self: None  # As when the user calls jax.distributed.initialize.
job._device_problems = lambda: ["there is no NVLink"] * (jax.process_index() == 1)
te.initialize()
assert job.known() is None
try:
    dense_layer(AG, dtype="bfloat16").verify(te.make_mesh(), "te")
except NotImplementedError as refusal:
    pathlib.Path(f"rank{jax.process_index()}").write_text(json.dumps(str(refusal)))"""
    assert ["on rank 1, there is no NVLink" in each for each in reports(jobs, 2, script)] == [True] * 2
