"""Reading launchers' variables. test_launchers.py runs the real launchers."""

import pytest

import te_cgemm as te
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


def test_one_of_several_never_runs_alone_in_silence(monkeypatch):
    for name in ("JOB_COMPLETION_INDEX", "WORLD_SIZE"):
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match=f"runs alone. {name} is set"):  # noqa: PT031
            patch.setenv(name, "2")
            te.initialize()
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", "localhost:1")
    with pytest.raises(UsageError, match="JAX_NUM_PROCESSES"):
        te.initialize()
    te.initialize(num_processes=1)


def test_flags_override_the_address_but_not_the_size():
    assert discover("[::1]:7000", env=SRUN).address == Address("::1", 7000)
    with pytest.raises(UsageError, match="Slurm started 16"):
        discover(num_processes=8, env=SRUN)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("n[3,5-6],m", "n3"), ("r[1-2]-n[07,09]", "r1-n07")]
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first
