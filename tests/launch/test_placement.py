"""Reading launchers' variables. test_launchers.py runs the real launchers."""

import sys

import pytest
from jobs import CLI, RANK_SCRIPT

import te_cgemm as te
from te_cgemm._src.config import peers
from te_cgemm._src.launch.placement import Address, discover, first_host
from te_cgemm.errors import UsageError

SRUN = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
}
TORCHRUN = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "gpu07", "MASTER_PORT": "29500"}
TORCHRUN |= {"TORCHELASTIC_RUN_ID": "none"}


def test_slurm_ranks_meet_on_the_first_node_at_a_port_of_their_step():
    first, second = discover(env=SRUN), discover(env=SRUN | {"SLURM_STEP_ID": "1"})
    assert (first.rank, first.size, first.address.host) == (5, 16, "gpu07")
    assert first.address.port != second.address.port


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_JOB_ID": "41", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},
        SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"},
        TORCHRUN | {"TE_CGEMM_JOINED_PID": "1"},
    ],
    ids=["plain", "batch_script", "salloc", "srun_pty", "child_of_a_rank"],
)
def test_not_a_rank(env):
    assert discover(env=env) is None


def test_the_innermost_launcher_counts():
    placement = discover(env=SRUN | TORCHRUN)
    assert (placement.launcher, placement.rank, placement.address) == ("torchrun", 3, Address("gpu07", 29501))
    assert discover(env=SRUN | {"PMI_RANK": "5", "PMI_SIZE": "16"}).launcher == "Slurm"


def test_the_restart_count_is_no_part_of_a_job():
    first, second = (discover(env=TORCHRUN | {"TORCHELASTIC_RESTART_COUNT": count}) for count in "01")
    assert first == second


def test_mpi_beats_a_rank_that_it_forwarded_to_another_host():
    mpi = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_MCA_orte_hnp_uri": "1.0;tcp6://[fd00::1]:5"}
    placement = discover(env=TORCHRUN | mpi)
    assert (placement.launcher, placement.rank, placement.address.host) == ("Open MPI", 1, "fd00::1")


@pytest.mark.parametrize("index", ["JOB_COMPLETION_INDEX", "JAX_PROCESS_ID"])
def test_a_pod_takes_the_jobs_size_from_a_variable_or_an_argument(index):
    pod = {index: "2", "JAX_COORDINATOR_ADDRESS": "job-0.job:6000"}
    for placement in (discover(env=pod | {"JAX_NUM_PROCESSES": "4"}), discover(num_processes=4, env=pod)):
        assert (placement.rank, placement.size, placement.address) == (2, 4, Address("job-0.job", 6000))


POD = {"TE_CGEMM_COORDINATOR_ADDRESS": "localhost:1", "JAX_PROCESS_ID": "1"}
PARTIAL = [
    POD,
    {"JAX_COORDINATOR_ADDRESS": "localhost:1"},
    {"JAX_PROCESS_ID": "0", "JAX_NUM_PROCESSES": "4"},
    {"JAX_PROCESS_ID": "1"},
    {"RANK": "0", "WORLD_SIZE": "4"},
    {"JOB_COMPLETION_INDEX": "0"},
    {"PMIX_RANK": "3"},
]


@pytest.fixture
def with_variables(monkeypatch):
    monkeypatch.setattr(peers, "_means_to_be_alone", False)
    return lambda env: [monkeypatch.setenv(*variable) for variable in env.items()]


@pytest.mark.parametrize("env", PARTIAL, ids=" ".join)
def test_one_of_several_runs_alone_only_if_it_says_so(env, with_variables):
    with_variables(env)
    with pytest.raises(UsageError, match=r"one of several.*JAX_NUM_PROCESSES.*num_processes=1"):
        te.initialize()
    te.initialize(num_processes=1)
    assert te.make_mesh().size == 8


@pytest.mark.parametrize("env", [SRUN, TORCHRUN, {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}])
def test_a_rank_that_has_not_joined_its_job_gets_no_mesh(env, with_variables):
    with_variables(env)
    with pytest.raises(UsageError, match=r"one of several. Call te_cgemm.initialize"):
        te.make_mesh()
    with_variables({"JAX_NUM_PROCESSES": "1"})
    assert te.make_mesh().size == 8


def test_variables_of_a_single_process_are_no_sign_of_peers(with_variables):
    with_variables({"RANK": "0", "WORLD_SIZE": "1", "SLURM_NTASKS": "16", "SLURM_PROCID": "0", "PMI_SIZE": ""})
    te.initialize()
    assert te.make_mesh().size == 8


@pytest.mark.parametrize(
    "command", [[*CLI, "check"], [*CLI, "run", "-n", "2", RANK_SCRIPT], [sys.executable, "-m", "pytest", "t.py"]]
)
def test_a_command_that_is_one_of_several_starts_no_job_of_its_own(command, jobs):
    (jobs.folder / "t.py").write_text("import pytest\n@pytest.mark.ranks(2)\ndef test(): ...")
    job = jobs.run(*command, RANK="1", WORLD_SIZE="4", PYTEST_PLUGINS="te_cgemm.pytest_plugin")
    assert job.status in (2, pytest.ExitCode.USAGE_ERROR), job.text
    assert "WORLD_SIZE=4 says that this process is one of several" in " ".join(job.text.split())


def test_flags_override_the_address_but_not_the_size():
    assert discover("[::1]:7000", env=SRUN).address == Address("::1", 7000)
    with pytest.raises(UsageError, match="Slurm started 16"):
        discover(num_processes=8, env=SRUN)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("n[3,5-6],m", "n3"), ("r[1-2]-n[07,09]", "r1-n07")]
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first
