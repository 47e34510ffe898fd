"""The real launchers, through the scripts in launchers/."""

import json
import os
import sys

import pytest
from jobs import CLI, RANK_SCRIPT, ROOT, SMALL_CHECK, free_port, missing, program

pytestmark = pytest.mark.slow

PYTEST = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(ROOT / "tests/distributed/test_gemm.py")]


def by_hand(address, rank):
    return ["--coordinator-address", address, "--num-processes", 2, "--process-id", rank, "--local-device-ids", rank]


def assert_checked(job, processes=2):
    assert job.status == 0, job.text
    report = json.loads(job.stdout.removeprefix("[rank 0] "))
    assert (report["ok"], report["processes"]) == (True, processes)


def test_check_joins_the_launchers_job(launch, jobs):
    job = launch("te-cgemm", *SMALL_CHECK).wait()
    assert_checked(job)
    assert "starting" not in job.stderr
    jobs.assert_nothing_left()


def test_pytest_gives_one_report(launch):
    job = launch(*PYTEST, "-k", "all_gather and ring").wait()
    assert job.status == 0, job.text
    assert job.stdout.count(" passed") == job.stdout.count("2 passed") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "Rank 1 raised RuntimeError: the data is damaged"),
        # Python 3.11 shows this status to the launcher alone.
        ("raise_exit", "Rank 1 exited with status 7" if sys.version_info >= (3, 12) else "Rank 1 exited early"),
        ("kill", "Rank 1 was killed"),
    ],
    ids=["raise", "exit", "kill"],
)
@pytest.mark.sample(7)
def test_a_failing_rank_ends_the_job(launch, jobs, fault, message):
    job = launch(sys.executable, RANK_SCRIPT, fault).wait()
    assert job.status != 0
    assert job.text.count(f"te-cgemm: {message}") == 1, job.text
    assert job.ended - jobs.mark("fault") < 30
    jobs.assert_nothing_left()


@pytest.mark.parametrize("launch", ["openmpi4", "torchrun"], indirect=True)
def test_ranks_end_when_their_launcher_is_killed(launch, jobs):
    job = launch(sys.executable, RANK_SCRIPT, "slow")
    jobs.mark("fault")
    job.process.kill()
    jobs.assert_nothing_left(seconds=5)


@pytest.mark.parametrize("launch", ["mpich"], indirect=True)
def test_run_under_a_launcher_starts_no_ranks_and_two_jobs_keep_apart(launch):
    for job in [launch(*CLI, "run", RANK_SCRIPT) for _ in range(2)]:
        assert job.wait().status == 0, job.text
        assert job.stdout.count('"total": 3.0') == 2


def test_check_and_pytest_by_hand(jobs):
    address = f"localhost:{free_port()}"
    first, second = [job.wait() for job in [jobs.start(*CLI, *SMALL_CHECK, *by_hand(address, rank)) for rank in (0, 1)]]
    assert_checked(first)
    assert (second.status, second.stdout) == (0, "")
    first, second = [
        job.wait() for job in [jobs.start(*PYTEST, "-k", "ring", *by_hand(address, rank)) for rank in (0, 1)]
    ]
    assert (first.status, second.status, "4 passed" in first.stdout, "passed" in second.stdout) == (0, 0, True, False)


def test_a_job_that_the_user_initialized_is_left_alone(jobs):
    address = f"127.0.0.1:{free_port()}"
    script = f"""
import sys, jax, psutil, te_cgemm
options = dict(cluster_detection_method="deactivate", coordinator_bind_address={address!r})
jax.distributed.initialize({address!r}, 2, int(sys.argv[1]), **options)
te_cgemm.initialize("localhost:1", 8, 7)
print(jax.process_count(), psutil.Process().children())"""
    for job in [jobs.start(sys.executable, "-c", script, rank) for rank in (0, 1)]:
        assert job.wait().stdout.endswith("2 []\n"), job.text


@pytest.mark.parametrize("launcher", ["run", "torchrun"])
def test_two_hosts(jobs, two_hosts, launcher):
    hosts, addresses = two_hosts
    start = [*CLI, "run"] if launcher == "run" else [program("torchrun", "TEST_TORCHRUN")]
    flags = ["--nnodes", 2, "--nproc-per-node", 2, "--master-addr", addresses[0], "--master_port", 29500]
    command = ["-m", "te_cgemm"] if launcher == "run" else ["--no-python", "--", *CLI]
    nodes = [
        jobs.start(*host, *start, *flags, "--node-rank", i, *command, *SMALL_CHECK) for i, host in enumerate(hosts)
    ]
    assert_checked(nodes[0].wait(), processes=4)
    assert nodes[1].wait().status == 0


def test_a_host_that_drops_off_the_network_ends_the_job(jobs, two_hosts):
    hosts, addresses = two_hosts
    command = [sys.executable, RANK_SCRIPT, "slow", "--by-hand", f"{addresses[0]}:29500", 2]
    ranks = [jobs.start(*host, *command, rank) for rank, host in enumerate(hosts)]
    began = jobs.mark("fault")
    jobs.run(*hosts[1], "ip", "link", "set", "cable", "down")
    assert all(job.wait().status != 0 and job.ended - began < 30 for job in ranks)
    assert "Rank 1 was killed or stopped, or its host is unreachable" in ranks[0].stderr


@pytest.mark.parametrize("has_mpi4py", [True, False], ids=["mpi4py", "no_mpi4py"])
def test_mpich_across_hosts_needs_mpi4py_or_a_flag(jobs, has_mpi4py):
    mpirun = os.environ.get("TEST_MPICH") or missing("the path of an mpirun in TEST_MPICH")
    start = f"import sys; {'' if has_mpi4py else 'sys.modules.update(mpi4py=None); '}"
    start += "from te_cgemm.__main__ import main; main()"
    library = os.path.join(os.path.dirname(mpirun), "../lib/libmpi.so.12")
    # Two names for this host make MPICH take it for two.
    hosts = ["-launcher", "fork", "-hosts", "localhost,127.0.0.1", "-n", 2]
    job = jobs.run(mpirun, *hosts, sys.executable, "-c", start, *SMALL_CHECK, MPI4PY_LIBMPI=library)
    if has_mpi4py:
        assert_checked(job)
    else:
        assert job.status != 0
        assert "Pass --coordinator-address" in job.stderr
