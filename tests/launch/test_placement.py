"""Reading launchers' variables. test_launchers.py runs the real launchers."""

import pytest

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


def test_flags_override_the_address_but_not_the_size():
    assert discover("[::1]:7000", env=SRUN).address == Address("::1", 7000)
    with pytest.raises(UsageError, match="Slurm started 16"):
        discover(num_processes=8, env=SRUN)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("n[3,5-6],m", "n3"), ("r[1-2]-n[07,09]", "r1-n07")]
)
def test_first_host(nodes, first):
    assert first_host(nodes) == first
