"""`te-cgemm run`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from te_cgemm._src.config import environment, peers
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.hardware import gpus
from te_cgemm._src.launch import output, rendezvous
from te_cgemm._src.launch.placement import Address, discover
from te_cgemm._src.launch.ranks import GRACE_S, Launch, Ranks
from te_cgemm._src.launch.supervisor import Supervisor
from te_cgemm._src.tools.commands import terminal
from te_cgemm._src.tools.commands.job import RankFlags
from te_cgemm._src.tools.flags import flag

_BYTES_PER_PYTHON = 20 << 20


def _like_torchrun(text: str, *names: str, **settings: Any) -> Any:
    """Return a flag that may be spelled with dashes or with underscores."""
    spellings = dict.fromkeys([*names, *(name[:2] + name[2:].replace("-", "_") for name in names)])
    return flag(text, *spellings, **settings)


_COUNT = _like_torchrun("Ranks here. Default: one for each GPU.", "-n", "--num-processes", "--nproc-per-node")
_GRACE = _like_torchrun(
    "Seconds that a rank has to save, once the job must end.",
    "--grace-period",
    panel="Job",
    min=0,
    envvar=Variable.GRACE,
)


def run(
    command: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="Passed on as they are.")],
    flags: RankFlags,
    count: Annotated[str | None, _COUNT] = None,
    module: Annotated[bool, flag("SCRIPT is a module, as for python -m.", "-m", "--module")] = False,
    nnodes: Annotated[int, flag("Hosts in the job. Run this command on each.", min=1)] = 1,
    node_rank: Annotated[int | None, _like_torchrun("This host's number.", "--node-rank", min=0)] = None,
    master_addr: Annotated[str | None, _like_torchrun("The host of node 0.", "--master-addr")] = None,
    master_port: Annotated[int | None, _like_torchrun("Default: 29500.", "--master-port")] = None,
    log_dir: Annotated[Path | None, _like_torchrun("Add each rank's output to rank-N.log.", "--log-dir")] = None,
    timeout: Annotated[float | None, flag("Seconds that the whole job may take.", panel="Job", min=0.001)] = None,
    grace_period: Annotated[float, _GRACE] = GRACE_S,
) -> int:
    """Start a script on several ranks. It calls te_cgemm.initialize() to join them.

    If a rank fails, all end, and the exit status is that rank's.
    """
    if command[0].startswith("-"):
        raise UsageError(f"No such option: {command[0]}. See te-cgemm run --help.")
    if not module and not os.path.exists(command[0]):
        raise UsageError(f"There is no script {command[0]}. Give its path, or -m and a module's name.")
    python = [sys.executable, "-m", *command] if module else [sys.executable, *command]
    address = _address(flags.coordinator_address, master_addr, master_port)
    env = flags.environment()
    outer = discover() or discover(num_processes=nnodes)  # A pod may know its index, and not how many there are.
    if outer and outer.size > 1 and nnodes == 1:  # A launcher has started the ranks, so this process becomes one.
        if count not in (None, str(outer.size)):
            raise UsageError(
                f"-n is {count}, but {outer.launcher} started {outer.size} ranks. Drop -n, or pass --nnodes."
            )
        if address:
            env[Variable.COORDINATOR_ADDRESS] = str(address)
        os.execve(sys.executable, python, environment.whole() | env | {Variable.GRACE: str(grace_period)})
    if outer and outer.size == nnodes > 1:  # One launcher task for each host, as under `srun --ntasks-per-node 1`.
        if node_rank is None:
            node_rank = outer.rank
        address = address or outer.address
        env[Variable.JOB_ID] = outer.job
    if nnodes == 1 and not outer:
        peers.refuse_to_go_on_alone("To join them, pass --nnodes. For a job on this host, set JAX_NUM_PROCESSES=1.")
    if nnodes > 1 and (address is None or node_rank is None):
        raise UsageError(f"--nnodes {nnodes} needs --node-rank, and --master-addr with the host of node 0.")
    if (node_rank or 0) >= nnodes:
        raise UsageError(f"--node-rank is {node_rank}: with --nnodes {nnodes}, give one from 0 to {nnodes - 1}.")
    ranks_here = _ranks_on_this_host(count, flags.platform, flags.share_gpus, flags.num_devices_per_process or 1)
    launch = Launch(python, ranks_here, env, nnodes, node_rank or 0, address, timeout, log_dir, grace=grace_period)
    with Ranks(launch) as ranks:
        outcome = Supervisor(ranks).wait()
    if outcome.message:
        terminal.say(outcome.message)
        log = None if outcome.rank is None else ranks.logs.get(outcome.rank)
        output.add_to_log(log, f"te-cgemm: {outcome.message}\n".encode(errors="backslashreplace"))
    return outcome.status


def _address(coordinator: str | None, host: str | None, port: int | None) -> Address | None:
    if coordinator is not None:
        address = Address.parse("--coordinator-address", coordinator)
    elif host is not None or port is not None:
        bare_host = (host or "").strip("[]") or rendezvous.loopback()
        joined = str(Address(bare_host, 29500 if port is None else port))
        address = Address.parse("--master-addr with --master-port", joined)
    elif named := Variable.COORDINATOR_ADDRESS.read():
        address = Address.parse(Variable.COORDINATOR_ADDRESS, named)
    else:
        return None
    rendezvous.resolve(address)
    return address


def _ranks_on_this_host(asked: str | None, platform: str | None, share_gpus: bool, devices_per_rank: int) -> int:
    visible, lacks_cuda = gpus.usable_gpus(platform or Variable.PLATFORMS.read())
    if platform == "gpu":
        gpus.require_gpus()
    elif lacks_cuda:
        terminal.say(f"WARNING: the ranks run on CPU, because this JAX has no CUDA support. {gpus.INSTALL_CUDA}")
    if asked in (None, "gpu", "auto") and visible:
        count = max(1, len(visible) // devices_per_rank)
    elif asked in ("cpu", "auto"):
        count = os.cpu_count() or 1
    elif asked and asked.isdecimal() and int(asked) > 0:
        count = int(asked)
    else:
        raise UsageError(
            f"-n is {asked or 'missing'}, and there are {len(visible)} GPUs. Give a number of ranks, 1 or more."
        )
    if count * _BYTES_PER_PYTHON > psutil.virtual_memory().total:
        raise UsageError(f"-n is {count}: this host's memory cannot hold so many processes. Give fewer.")
    if visible:
        gpus.assign([gpus.Claim("this host", visible, devices_per_rank, share=share_gpus)] * count)
    return count
