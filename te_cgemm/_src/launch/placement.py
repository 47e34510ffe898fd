"""Which rank of which job this process is, from explicit arguments or from its launcher's variables."""

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.config.peers import is_slurm_task

Environment = Mapping[str, str]
# These values of `Placement.launcher` are told apart elsewhere.
BY_HAND = "by hand"
OWN_LAUNCHER = "te-cgemm run"
VARIABLES = "the environment"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @staticmethod
    def parse(source: str, text: str) -> "Address":
        found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]*)):(\d{1,5})", text.strip(), re.ASCII)
        if not found or not 0 < int(found[3]) < 65536:
            raise UsageError(f"{source} is {text!r}: give HOST:PORT, with a port from 1 to 65535, such as node0:29600.")
        return Address(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Placement:
    launcher: str
    rank: int
    size: int
    job: str = ""  # The same on all ranks, and on no other job's. Empty if the launcher has no such thing.
    one_host: bool | None = None
    address: Address | None = None
    address_is_a_guess: bool = False


def discover(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    env: Environment | None = None,
) -> Placement | None:
    """Return this process's place in its job, or None if nothing started it as a rank."""
    if env is None:
        env = environment.whole()
    address = None
    if coordinator_address is not None:
        address = Address.parse("--coordinator-address", coordinator_address)
    elif env.get(Variable.COORDINATOR_ADDRESS):
        address = Address.parse(Variable.COORDINATOR_ADDRESS, env[Variable.COORDINATOR_ADDRESS])
    if num_processes is not None and num_processes < 1:
        raise UsageError(f"--num-processes is {num_processes}: give 1 or more.")
    placement = _from_launcher(env, num_processes)
    spans_hosts = process_id is not None or (placement and not placement.one_host)
    if address is None and spans_hosts and env.get(Variable.JAX_COORDINATOR):
        address = Address.parse(Variable.JAX_COORDINATOR, env[Variable.JAX_COORDINATOR])
    if process_id is not None:
        placement = _by_hand(address, num_processes, process_id, placement)
    if placement is None:
        if coordinator_address is not None:
            raise UsageError("--coordinator-address needs --num-processes and --process-id, or a launcher.")
        return None
    if num_processes not in (None, placement.size):
        raise UsageError(
            f"--num-processes is {num_processes}, but {placement.launcher} started {placement.size}. Leave it out. "
            "To run alone, give 1 with a --process-id of 0."
        )
    if address is not None:
        placement = replace(placement, address=address, address_is_a_guess=False)
    return replace(placement, job=placement.job or env.get(Variable.JOB_ID, ""))


def _by_hand(address: Address | None, size: int | None, rank: int, launched: Placement | None) -> Placement:
    if launched and launched.rank == rank and size in (None, launched.size):
        return launched
    if size is None or (address is None and size > 1):
        raise UsageError("--process-id needs --num-processes and --coordinator-address.")
    if not 0 <= rank < size:
        raise UsageError(f"--process-id is {rank}: with {size} processes, give one from 0 to {size - 1}.")
    return Placement(BY_HAND, rank, size)


def _from_launcher(env: Environment, size: int | None) -> Placement | None:
    torchrun_variable = "TORCHELASTIC_RUN_ID" if "TORCHELASTIC_RUN_ID" in env else "RANK"
    pod_variable = "JAX_PROCESS_ID" if "JAX_PROCESS_ID" in env else "JOB_COMPLETION_INDEX"
    by_variable = {
        Variable.RANK: _own(env),
        "OMPI_COMM_WORLD_RANK": _open_mpi(env),
        "PMI_RANK": _mpich(env),
        torchrun_variable: _torchrun(env),
        "SLURM_PROCID": _slurm(env),
        pod_variable: _pod(env, pod_variable, size),
    }
    names = [name for name in by_variable if by_variable[name]]
    # A rank's child inherits the launcher's variables, but is no rank.
    is_child = env.get(Variable.JOINED_PID, str(os.getpid())) != str(os.getpid())
    if is_child:
        names.insert(0, Variable.JOINED_PID)
    # Launchers nest. The innermost is the one whose variable the fewest of this process's ancestors have.
    innermost = min(names, key=lambda name: len(_holders(name, env[name])), default="")
    placement = by_variable.get(innermost)
    if placement and not 0 <= placement.rank < placement.size:
        raise UsageError(
            f"The variables of {placement.launcher} say rank {placement.rank} of {placement.size}. Unset them."
        )
    return placement


def _own(env: Environment) -> Placement | None:
    if Variable.RANK not in env:
        return None
    size = _number(env, Variable.SIZE)
    return Placement(OWN_LAUNCHER, _number(env, Variable.RANK), size, one_host=_number(env, "LOCAL_WORLD_SIZE") == size)


def _torchrun(env: Environment) -> Placement | None:
    """Read torchrun's variables. A shell or an operator may have set them, and need not stay while the job runs."""
    if not all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    size = _number(env, "WORLD_SIZE")
    port = _number(env, "MASTER_PORT")
    run_id = env.get("TORCHELASTIC_RUN_ID")
    one_host = env.get("LOCAL_WORLD_SIZE") == str(size)
    hub_port = port + 1 if port < 65535 else port - 1  # torchrun itself listens on MASTER_PORT.
    address = None if one_host else Address(env["MASTER_ADDR"].strip("[]"), hub_port)
    launcher = "torchrun" if run_id else VARIABLES
    return Placement(launcher, _number(env, "RANK"), size, f"{run_id}/{port}", one_host, address)


def _pod(env: Environment, rank_variable: str, size: int | None) -> Placement | None:
    if rank_variable not in env or not env.keys() & {Variable.JAX_COORDINATOR, Variable.COORDINATOR_ADDRESS}:
        return None
    if "JAX_NUM_PROCESSES" in env:
        size = _number(env, "JAX_NUM_PROCESSES")
    return Placement(VARIABLES, _number(env, rank_variable), size) if size and size > 1 else None


def _open_mpi(env: Environment) -> Placement | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank = _number(env, "OMPI_COMM_WORLD_RANK")
    size = _number(env, "OMPI_COMM_WORLD_SIZE")
    one_host = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)
    mpirun = env.get("OMPI_MCA_orte_hnp_uri", "")  # Version 4 only. Rank 0 is on mpirun's host unless told otherwise.
    job = env.get("PMIX_NAMESPACE", "") + mpirun
    host = None if one_host else re.search(r"tcp://([\d.]+)|tcp6://\[([\da-fA-F:]+)", mpirun)
    address = host and Address(host[1] or host[2], _port_for(job))
    return Placement("Open MPI", rank, size, job, one_host, address, address_is_a_guess=True)


def _mpich(env: Environment) -> Placement | None:
    if "PMI_RANK" not in env or ("MPI_LOCALNRANKS" not in env and "SLURM_STEP_ID" in env):
        return None
    size = _number(env, "PMI_SIZE")
    one_host = env.get("MPI_LOCALNRANKS") == str(size)
    # On one host, the job is named after the process that started the ranks: the nearest ancestor without this rank.
    ancestors = psutil.Process().parents()
    depth = max(1, len(_holders("PMI_RANK", env["PMI_RANK"])))
    job = ""
    if one_host and depth <= len(ancestors):
        starter = ancestors[depth - 1]
        job = f"{starter.pid}/{starter.name()}"
    return Placement("MPICH", _number(env, "PMI_RANK"), size, job, one_host)


def _slurm(env: Environment) -> Placement | None:
    if "SLURM_STEP_NUM_TASKS" not in env or not is_slurm_task(_number(env, "SLURM_STEP_ID")):
        return None
    size = _number(env, "SLURM_STEP_NUM_TASKS")
    if size == 1:
        return None  # As in `srun --pty bash`, whose user expects commands to start their own ranks.
    job = f"{env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}"
    one_host = env.get("SLURM_STEP_NUM_NODES") == "1"
    address = None if one_host else Address(first_host(env.get("SLURM_STEP_NODELIST", "")), _port_for(job))
    return Placement("Slurm", _number(env, "SLURM_PROCID"), size, job, one_host, address)


def first_host(node_list: str) -> str:
    """Return the first name in a Slurm host list, such as `rack[2-3]-n[07,09],login`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _port_for(job: str) -> int:
    """Return a port on which all ranks agree, below the range that the kernel hands out."""
    return 20000 + int.from_bytes(job.encode()) % 9973


def _holders(name: str, value: str) -> list[psutil.Process]:
    """Return this process and its nearest ancestors, for as long as each was started with this variable."""
    holders = []
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            if process.environ().get(name) != value:
                break
            holders.append(process)
    return holders


def _number(env: Environment, name: str) -> int:
    try:
        return int(env[name])
    except (KeyError, ValueError):
        raise UsageError(f"The launcher's variable {name} is {env.get(name)!r}: set it to a number.") from None
