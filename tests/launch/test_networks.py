"""Proxies, IPv6, pods and nested launchers. Every peer and proxy here is the test's own."""

import os
import socket
import sys

import pytest
from jobs import CLI, RANK_SCRIPT, ROOT, free_port, missing, program, wait_until

pytestmark = pytest.mark.slow


def assert_summed(job, ranks=2):
    assert (job.wait().status, job.stdout.count('"total": 3.0')) == (0, ranks), job.text


def test_the_ranks_do_not_go_through_a_proxy(jobs):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert_summed(jobs.start(*CLI, "run", "-n", 2, "--timeout", 40, RANK_SCRIPT, **names, no_proxy=None))
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


@pytest.mark.parametrize("two_hosts", ["ipv6"], indirect=True)
def test_hosts_that_have_only_ipv6(jobs, two_hosts):
    hosts, addresses = two_hosts
    assert_summed(jobs.start(*hosts[0], *CLI, "run", "-n", 2, RANK_SCRIPT))
    flags = ["-n", 1, "--nnodes", 2, "--master-addr", addresses[0], "--node-rank"]
    for job in [jobs.start(*host, *CLI, "run", *flags, i, RANK_SCRIPT) for i, host in enumerate(hosts)]:
        assert_summed(job, ranks=1)


@pytest.mark.parametrize("two_hosts", ["ipv4", "ipv6"], indirect=True)
def test_pods_wait_for_a_name_that_appears_late(jobs, two_hosts):
    hosts, addresses = two_hosts
    (names := jobs.folder / "hosts").write_text("")
    (sources := jobs.folder / "nsswitch.conf").write_text("hosts: files\n")  # So that no name server is asked.
    own_names = f'mount --bind {names} /etc/hosts && mount --bind {sources} /etc/nsswitch.conf && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", own_names, "sh", sys.executable, RANK_SCRIPT]
    env = {"JAX_COORDINATOR_ADDRESS": "train-0.train:6000", "JAX_NUM_PROCESSES": "2"}
    pods = [jobs.start(*host, *command, JOB_COMPLETION_INDEX=str(i), **env) for i, host in enumerate(hosts)]
    wait_until(lambda: all("is not known yet" in pod.stderr for pod in pods))
    names.write_text(f"{addresses[0]} train-0.train\n")
    for pod in pods:
        assert_summed(pod, ranks=1)


def test_a_job_joins_again_after_torchrun_restarts_it(jobs):
    once = f'[ -e fault ] && exec "$0" {RANK_SCRIPT} || exec "$0" {RANK_SCRIPT} raise'
    flags = {"TORCHRUN": program("torchrun", "TEST_TORCHRUN")}
    flags["TORCHRUN_ARGS"] = "--standalone --local-addr 127.0.0.1 --max-restarts 1"
    job = jobs.start(ROOT / "launchers/torchrun.sh", 2, "sh", "-c", once, sys.executable, **flags)
    assert_summed(job)
    assert "the data is damaged" in job.stderr


@pytest.mark.parametrize("launch", ["openmpi5", "mpich"], indirect=True)
def test_mpirun_inside_another_launchers_rank(jobs, launch):
    jobs.env |= {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    jobs.env |= {"TORCHELASTIC_RUN_ID": "outer", "TE_CGEMM_JOINED_PID": "1"}
    assert_summed(launch(sys.executable, RANK_SCRIPT, "--timeout", 30))


def test_the_mpirun_script_forwards_our_variables_to_other_hosts(jobs, two_hosts):
    hosts, addresses = two_hosts
    mpirun = os.environ.get("TEST_OPENMPI4") or missing("the path of an mpirun in TEST_OPENMPI4")
    # Like ssh, it gives the other host a fresh environment.
    kept = " ".join(f"{name}={jobs.env[name]}" for name in ("PATH", "TEST_TAG", "TMPDIR"))
    (agent := jobs.folder / "agent").write_text(
        f'#!/bin/sh\nshift\nexec {" ".join(hosts[1])} env -i {kept} sh -c "$*"\n'
    )
    agent.chmod(0o755)
    env = {"MPIRUN": mpirun, "MPIRUN_ARGS": f"--mca plm_rsh_agent {agent} --host {','.join(addresses)}"}
    say = ["sh", "-c", "echo $TE_CGEMM_BACKEND/$XLA_FLAGS/$OMPI_COMM_WORLD_LOCAL_SIZE"]
    job = jobs.run(*hosts[0], ROOT / "launchers/mpirun.sh", 2, *say, TE_CGEMM_BACKEND="xla", XLA_FLAGS="a b", **env)
    assert job.stdout == "xla/a b/1\n" * 2, job.text
