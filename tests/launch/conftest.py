import os
import subprocess

import pytest
from jobs import ROOT, missing, program
from slurm import one_node_cluster

LAUNCHERS = ROOT / "launchers"
# `sbatch --wait` asks ever more rarely, and so can be half a minute late.
SBATCH_AND_WAIT = """id=$(sbatch --parsable "$@") || exit
while [ -n "$(squeue --noheader --jobs "$id")" ]; do sleep 0.3; done
scontrol show job "$id" | grep -q JobState=COMPLETED"""


@pytest.fixture(scope="session")
def slurm_conf(tmp_path_factory):
    if os.geteuid() != 0:
        missing("root, to start Slurm")
    with one_node_cluster(tmp_path_factory.mktemp("slurm")) as conf:
        yield str(conf)


@pytest.fixture(params=["openmpi4", "openmpi5", "mpich", "torchrun", "slurm"])
def launch(request, jobs):
    """Runs a command on two ranks, through the script in launchers/."""

    def mpi(variable):
        path = os.environ.get(variable) or missing(f"the path of an mpirun in {variable}")
        return lambda *command: jobs.start(LAUNCHERS / "mpirun.sh", 2, *command, MPIRUN=path)

    if request.param == "torchrun":
        path = program("torchrun", "TEST_TORCHRUN")
        return lambda *command: jobs.start(LAUNCHERS / "torchrun.sh", 2, *command, TORCHRUN=path)
    if request.param == "slurm":
        conf = request.getfixturevalue("slurm_conf")
        files = ["--output", jobs.folder / "slurm.out", "--error", jobs.folder / "slurm.err"]

        def submit(*command):
            arguments = ["--ntasks", 2, *files, LAUNCHERS / "slurm.sbatch", *command]
            job = jobs.start("sh", "-c", SBATCH_AND_WAIT, "sh", *arguments, SLURM_CONF=conf)
            job.stdout_path, job.stderr_path = files[1::2]
            return job

        return submit
    return mpi(f"TEST_{request.param.upper()}")


@pytest.fixture
def two_hosts(request, jobs):
    """Two network namespaces joined by a cable. Yields the command prefix and the address of each."""
    ip = program("ip")
    if os.geteuid() != 0:
        missing("root, to make network namespaces")
    names, addresses = [f"te{jobs.tag[:8]}{side}" for side in "ab"], ["10.213.0.1", "10.213.0.2"]
    prefix = "/24"
    if getattr(request, "param", "") == "ipv6":
        addresses, prefix = ["fd00:213::1", "fd00:213::2"], "/64 nodad"
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for name, address in zip(names, addresses, strict=True):
        steps += [
            f"-n {name} addr add {address}{prefix} dev cable",
            f"-n {name} link set cable up",
            f"-n {name} link set lo up",
            *[f"-n {name} addr del 127.0.0.1/8 dev lo"] * (":" in address),
        ]
    try:
        for step in steps:
            subprocess.run([ip, *step.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names], addresses
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], check=False)
