"""Faults that take a time limit to show, and faults at the rendezvous. test_run.py has the quick ones."""

import json
import socket
import subprocess
import sys
import time

import psutil
import pytest
from jobs import CLI, RANK_SCRIPT, SMALL_CHECK, free_port, wait_until
from scenes import SUMS_AGAIN, Scene

pytestmark = pytest.mark.slow


def rank_by_hand(jobs, port, rank, *arguments, size=2, **env):
    return jobs.start(sys.executable, RANK_SCRIPT, *arguments, "--by-hand", f"127.0.0.1:{port}", size, rank, **env)


def check_by_hand(jobs, port, rank, *arguments, size=2):
    flags = ["--coordinator-address", f"127.0.0.1:{port}", "-n", size, "--process-id", rank]
    return jobs.start(*CLI, *SMALL_CHECK, *flags, *arguments)


def test_a_stopped_rank_ends_its_job_but_a_suspension_or_a_debugger_does_not(jobs):
    """JAX's own heartbeat would end all three after 100 s, so the ranks also say how long it is set to wait."""
    script = f"""join = jax.distributed.initialize
def patient_join(*args, **options):
    assert options["heartbeat_timeout_seconds"] > 86400
    join(*args, **options); pathlib.Path(f"patient{{args[2]}}").touch()
jax.distributed.initialize = patient_join
{SUMS_AGAIN}"""
    jobs.env["TE_CGEMM_STOP_TIMEOUT"] = "8"
    scenes = {name: Scene(jobs, name, script) for name in ("stopped", "suspended", "debugged")}
    (_, stopped), suspended, (_, debugged) = [scene.ranks() for scene in scenes.values()]
    everything = [*suspended, *(child for rank in suspended[:1] for child in rank.children())]
    for process in (stopped, *everything):
        process.suspend()
    began = time.time()
    attach = f"import ctypes, sys; assert ctypes.CDLL(None).ptrace(16, {debugged.pid}, 0, 0) == 0; sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", attach], stdin=subprocess.PIPE):
        wait_until(lambda: debugged.status() == psutil.STATUS_TRACING_STOP, 10)
        job = scenes["stopped"].job.wait()
        assert (job.status, "te-cgemm: Rank 1 was stopped" in job.stderr) == (3, True), job.text
        assert 8 < job.ended - began < 38
        time.sleep(3)
    for process in (debugged, *everything):
        process.resume()
    for name in ("suspended", "debugged"):
        scenes[name].touch("go")
        assert (scenes[name].job.wait().status, scenes[name].marked("patient")) == (0, [0, 1]), scenes[name].job.text
    jobs.assert_nothing_left()


def test_a_slow_rank_is_left_alone(jobs):
    job = jobs.run(*CLI, "run", "-n", 4, RANK_SCRIPT, "slow")
    assert (job.status, job.stdout.count('"total": 10.0')) == (0, 4), job.text


def test_missing_ranks_are_named(jobs):
    port = free_port()
    first, third = [job.wait() for job in [check_by_hand(jobs, port, rank, "--timeout", 5, size=4) for rank in (0, 2)]]
    assert (first.status, third.status) == (3, 3)
    assert "ranks 1, 3 of 4 never joined" in json.loads(first.stdout)["error"]
    alone = check_by_hand(jobs, port, 1, "--timeout", 1).wait()
    assert (alone.status, f"rank 0 never joined at 127.0.0.1:{port}" in alone.stderr) == (3, True)


def test_a_stuck_job_shows_each_ranks_stack(jobs):
    job = jobs.run(*CLI, "run", "-n", 2, "--timeout", 15, RANK_SCRIPT, "sleep")
    first, second = job.stderr.split("Stack of rank ")[1:]
    assert job.status == 3
    assert "rank_script.py" in first
    assert "in misbehave" in second
    jobs.assert_nothing_left()


def test_a_check_that_is_stuck_in_a_collective_times_out(jobs):
    port, start = (
        free_port(),
        "import time, te_cgemm._src.ops.linear.workload as s, te_cgemm._src.tools.commands as c; {}c.main()",
    )
    flags = [*SMALL_CHECK, "--coordinator-address", f"127.0.0.1:{port}", "-n", 2, "--timeout", 15, "--process-id"]
    faults = ["", "s.run_oracle = lambda *_: time.sleep(600); "]
    first, _ = [
        job.wait() for job in [jobs.start(sys.executable, "-c", start.format(faults[r]), *flags, r) for r in (0, 1)]
    ]
    error = json.loads(first.stdout)["error"]
    assert first.status == 3
    assert all(part in error for part in ("Timed out after 15 s", "dense-all_gather", "Stack of rank 0", "<lambda>"))


def test_ranks_that_were_asked_different_things_stop_before_any_collective(jobs):
    port = free_port()
    for job in [check_by_hand(jobs, port, rank, "--seq-len", 64 * (rank + 1)) for rank in (0, 1)]:
        assert job.wait().status == 2
        assert "--seq-len is 128 on rank 1 but 64 on rank 0" in job.stderr
        assert "checking" not in job.stderr


def test_ranks_with_different_versions_stop(jobs):
    port, start = (
        free_port(),
        "import te_cgemm; te_cgemm.__version__ += '{0}'; te_cgemm.initialize('127.0.0.1:{1}', 2, {0})",
    )
    for job in [jobs.start(sys.executable, "-c", start.format(rank, port)) for rank in (0, 1)]:
        assert (job.wait().status, "The ranks differ: te_cgemm is" in job.stderr) == (2, True)


def test_ranks_with_different_xla_flags_stop_unless_those_are_local(jobs):
    def run(*flags):
        port = free_port()
        return [job.wait() for job in [rank_by_hand(jobs, port, rank, XLA_FLAGS=flags[rank]) for rank in (0, 1)]]

    for job in run("--xla_cpu_enable_fast_math=false", "--xla_cpu_enable_fast_math=true"):
        assert (job.status, "--xla_cpu_enable_fast_math in XLA_FLAGS is 'true' on rank 1" in job.stderr) == (2, True)
    assert [job.status for job in run(f"--xla_dump_to={jobs.folder}/dump", "")] == [0, 0]


def test_a_port_that_another_program_holds(jobs):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as holder:
        first, second = [job.wait() for job in [check_by_hand(jobs, holder.getsockname()[1], rank) for rank in (0, 1)]]
    assert (first.status, "the port is taken" in first.stderr) == (3, True)
    assert (second.status, "taken by another program" in second.stderr) == (3, True)


def test_a_second_job_on_a_running_jobs_port_fails_and_the_first_goes_on(jobs):
    port = free_port()
    first = [rank_by_hand(jobs, port, rank, "sleep") for rank in (0, 1)]
    jobs.mark("fault")
    time.sleep(1)
    second = [job.wait() for job in [rank_by_hand(jobs, port, rank) for rank in (0, 1)]]
    assert [job.status != 0 for job in second] == [True, True]
    assert ("port is taken" in second[0].stderr, "taken by another job" in second[1].stderr) == (True, True)
    assert [job.process.poll() for job in first] == [None, None]


@pytest.mark.parametrize("ids", [("", ""), ("a", "b")], ids=["anonymous", "named"])
def test_two_jobs_that_start_on_one_port_never_mix(jobs, ids):
    port = free_port()
    pairs = [[rank_by_hand(jobs, port, rank, "--timeout", 15, TE_CGEMM_JOB_ID=name) for rank in (0, 1)] for name in ids]
    passed = [[job.wait().status == 0 for job in pair] for pair in pairs]
    assert sorted(passed) == [[False, False], [bool(ids[0])] * 2]
    assert all("total" not in job.stdout for pair in pairs for job in pair if job.status)
