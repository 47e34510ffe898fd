"""Which rank of which job this process is, from explicit arguments or from its launcher's variables."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import psutil

from te_cgemm._src.config import environment
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError

Environment = Mapping[str, str]
BY_HAND, OWN_LAUNCHER = "by hand", "te-cgemm run"
_SLURM_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # The batch script and salloc's shell are steps of one task each.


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
    """None means that nothing started this process as a rank."""
    address, env = None, environment.whole() if env is None else env
    if coordinator_address is not None:
        address = Address.parse("--coordinator-address", coordinator_address)
    elif env.get(Variable.COORDINATOR_ADDRESS):
        address = Address.parse(Variable.COORDINATOR_ADDRESS, env[Variable.COORDINATOR_ADDRESS])
    if num_processes is not None and num_processes < 1:
        raise UsageError(f"--num-processes is {num_processes}: give 1 or more.")
    placement = _from_launcher(env)
    if process_id is not None:
        placement = _by_hand(address, num_processes, process_id, placement)
    if placement is None:
        if coordinator_address is not None:
            raise UsageError("--coordinator-address needs --num-processes and --process-id, or a launcher.")
        return None
    if num_processes not in (None, placement.size):
        raise UsageError(
            f"--num-processes is {num_processes}, but {placement.launcher} started {placement.size}. Leave it out."
        )
    if address is not None:
        placement = replace(placement, address=address, address_is_a_guess=False)
    return replace(placement, job=placement.job or env.get(Variable.JOB_ID, ""))


def parse_device_ids(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = text.split(",")
    if not all(part.strip().isdecimal() for part in parts) or len(set(map(int, parts))) < len(parts):
        raise UsageError(f"--local-device-ids is {text!r}: give distinct numbers, such as 0,1.")
    return list(map(int, parts))


def _by_hand(address: Address | None, size: int | None, rank: int, launched: Placement | None) -> Placement:
    if launched and launched.rank == rank and size in (None, launched.size):
        return launched
    if size is None or (address is None and size > 1):
        raise UsageError("--process-id needs --num-processes and --coordinator-address.")
    if not 0 <= rank < size:
        raise UsageError(f"--process-id is {rank}: with {size} processes, give one from 0 to {size - 1}.")
    return Placement(BY_HAND, rank, size)


def _from_launcher(env: Environment) -> Placement | None:
    if env.get(Variable.JOINED_PID, str(os.getpid())) != str(os.getpid()):
        return None  # A rank's child inherits the launcher's variables, but is no rank.
    # Innermost first: any of the others may run inside a Slurm step.
    readers: tuple[Callable[[Environment], Placement | None], ...] = (_own, _torchrun, _open_mpi, _mpich, _slurm)
    placement = next(filter(None, (read(env) for read in readers)), None)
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
    if not all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return None
    size, port = _number(env, "WORLD_SIZE"), _number(env, "MASTER_PORT")
    one_host = env.get("LOCAL_WORLD_SIZE") == str(size)
    job = f"{env.get('TORCHELASTIC_RUN_ID')}/{port}/{env.get('TORCHELASTIC_RESTART_COUNT')}"
    # torchrun itself listens on MASTER_PORT.
    address = None if one_host else Address(env["MASTER_ADDR"], port + 1 if port < 65535 else port - 1)
    return Placement("torchrun", _number(env, "RANK"), size, job, one_host, address)


def _open_mpi(env: Environment) -> Placement | None:
    if "OMPI_COMM_WORLD_RANK" not in env:
        return None
    rank, size = _number(env, "OMPI_COMM_WORLD_RANK"), _number(env, "OMPI_COMM_WORLD_SIZE")
    one_host = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)
    mpirun = env.get("OMPI_MCA_orte_hnp_uri", "")  # Version 4 only. Rank 0 is on mpirun's host unless told otherwise.
    job = env.get("PMIX_NAMESPACE", "") + mpirun
    host = None if one_host else re.search(r"tcp://([\d.]+)", mpirun)
    address = host and Address(host[1], _port_for(job))
    return Placement("Open MPI", rank, size, job, one_host, address, address_is_a_guess=True)


def _mpich(env: Environment) -> Placement | None:
    if "PMI_RANK" not in env or ("MPI_LOCALNRANKS" not in env and "SLURM_STEP_ID" in env):
        return None
    size = _number(env, "PMI_SIZE")
    one_host = env.get("MPI_LOCALNRANKS") == str(size)
    return Placement("MPICH", _number(env, "PMI_RANK"), size, _starter("PMI_RANK") if one_host else "", one_host)


def _slurm(env: Environment) -> Placement | None:
    if "SLURM_STEP_NUM_TASKS" not in env or not 0 <= _number(env, "SLURM_STEP_ID") < _SLURM_FIRST_SPECIAL_STEP:
        return None
    size = _number(env, "SLURM_STEP_NUM_TASKS")
    if size == 1:
        return None  # As in `srun --pty bash`, whose user expects commands to start their own ranks.
    job, one_host = f"{env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}", env.get("SLURM_STEP_NUM_NODES") == "1"
    address = None if one_host else Address(first_host(env.get("SLURM_STEP_NODELIST", "")), _port_for(job))
    return Placement("Slurm", _number(env, "SLURM_PROCID"), size, job, one_host, address)


def first_host(node_list: str) -> str:
    """The first name in a Slurm host list, such as `rack[2-3]-n[07,09],login`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _port_for(job: str) -> int:
    """A port below the range that the kernel hands out, on which all ranks agree."""
    return 20000 + int.from_bytes(job.encode()) % 9973


def _starter(rank_variable: str) -> str:
    """The launcher's process on this host: the nearest ancestor that is not a rank's wrapper script."""
    for ancestor in psutil.Process().parents():
        try:
            if rank_variable in ancestor.environ():
                continue
        except psutil.AccessDenied:
            pass
        return f"{ancestor.pid}/{ancestor.name()}"
    return ""


def _number(env: Environment, name: str) -> int:
    try:
        return int(env[name])
    except (KeyError, ValueError):
        raise UsageError(f"The launcher's variable {name} is {env.get(name)!r}: set it to a number.") from None
