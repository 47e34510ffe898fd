"""Running a command's work on every rank: either start the ranks, or be one of them."""

import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import psutil
from rich.console import Console

from te_cgemm._src.config import files, peers
from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import BROKEN, PASSED, USAGE, WRONG, JobError, UsageError
from te_cgemm._src.core import winners
from te_cgemm._src.hardware import gpus
from te_cgemm._src.launch.ending import describe
from te_cgemm._src.launch.placement import OWN_LAUNCHER, Placement, discover
from te_cgemm._src.launch.ranks import Launch, Ranks, helper_command
from te_cgemm._src.launch.supervisor import Supervisor
from te_cgemm._src.tools.commands import terminal
from te_cgemm._src.tools.flags import flag

if TYPE_CHECKING:
    from te_cgemm._src.launch.guard import Guard

Report = dict[str, Any]
Platform = Literal["cpu", "gpu"]
_CPU_RANKS = 4
_BYTES_PER_PROCESS = 300 << 20


@dataclass(frozen=True)
class RankFlags:
    """The flags of a job that `te-cgemm run` has too."""

    coordinator_address: Annotated[str | None, flag("Where rank 0 listens.", panel="Job", metavar="HOST:PORT")] = None
    num_devices_per_process: Annotated[int | None, flag("Devices for each rank.", panel="Job", min=1)] = None
    platform: Annotated[Platform | None, flag("Run on this platform, or fail.", panel="Job")] = None
    share_gpus: Annotated[bool, flag("Ranks share a GPU. It spoils timings.", "--share-gpus", panel="Job")] = False

    def environment(self) -> dict[str, str]:
        env: dict[str, str] = {Variable.SHARE_GPUS: "1"} if self.share_gpus else {}
        if self.platform:
            env[Variable.PLATFORMS] = "cuda,cpu" if self.platform == "gpu" else "cpu"
        if self.num_devices_per_process:
            env[Variable.DEVICES_PER_PROCESS] = str(self.num_devices_per_process)
        return env


@dataclass(frozen=True)
class JobFlags(RankFlags):
    num_processes: Annotated[int | None, flag("How many ranks.", "--num-processes", "-n", panel="Job", min=1)] = None
    process_id: Annotated[int | None, flag("This rank, if you start the ranks by hand.", panel="Job", min=0)] = None
    local_device_ids: Annotated[str | None, flag("This rank's GPUs, such as 0,1.", panel="Job")] = None


@dataclass(frozen=True)
class Task:
    """What a command does on every rank, and how its report is shown."""

    agreed: Mapping[str, Any]  # What all ranks must have been asked alike.
    timeout: float
    bytes_per_device: Callable[[int, str], int]  # From the device count and platform. Raises if they do not suit.
    run: Callable[[Callable[[str], None]], Report]  # Calls its argument with the name of each step that it begins.
    table: Callable[[Report, Console], None]
    suits_one_gpu: bool = False
    shares_one_gpu: Callable[[], bool] = lambda: False  # As if with --share-gpus. Asked only if there is one GPU.
    draw: Callable[[Report], None] = lambda report: None

    def show(self, report: Report) -> int:
        """Write the pictures, print the report, and return the exit status."""
        self.draw(report)
        unwritten = report.get("unwritten", ())
        terminal.show(report | {"ok": report["ok"] and not unwritten}, lambda _, console: self.table(report, console))
        for line in unwritten:
            terminal.say(line)
        if not report["ok"]:
            return WRONG
        return BROKEN if unwritten else PASSED


def execute(flags: JobFlags, task: Task) -> int:
    """Run the task on every rank, and return the command's exit status."""
    placement = discover(flags.coordinator_address, flags.num_processes, flags.process_id)
    if placement is None:
        if flags.num_processes is None:
            peers.refuse_to_go_on_alone(f"{peers.HOW_TO_JOIN} To start ranks on this host, pass --num-processes.")
        return _start_ranks(flags, task)
    if placement.rank > 0:
        terminal.request_json(False)
    return _be_a_rank(placement, flags, task)


def _choose_platform(flags: JobFlags, refuse_one_gpu: bool) -> tuple[Platform, list[str], list[str]]:
    """Return the platform, its GPUs, and warnings for the result."""
    if flags.platform == "cpu" or (flags.platform is None and not gpus.allows_gpus(Variable.PLATFORMS.read())):
        return "cpu", [], []
    if flags.platform == "gpu" or flags.share_gpus:
        return "gpu", gpus.require_gpus(), []
    visible, lacks_cuda = gpus.usable_gpus(None)
    if lacks_cuda:
        reason = "this machine has GPUs, but its JAX has no CUDA support"
        return "cpu", [], [f"Only CPUs were used: {reason}. {gpus.INSTALL_CUDA}"]
    if len(visible) == 1 and refuse_one_gpu:
        return "cpu", [], ["Only CPUs were used: there is one GPU. To run 4 ranks on it, pass --share-gpus."]
    return ("gpu" if visible else "cpu"), visible, []


def _start_ranks(flags: JobFlags, task: Task) -> int:
    if flags.local_device_ids is not None:
        raise UsageError("--local-device-ids is for one rank, with --process-id. Use CUDA_VISIBLE_DEVICES instead.")
    refuse_one_gpu = flags.num_processes != 1 and not task.suits_one_gpu
    if refuse_one_gpu:
        _, visible, _ = _choose_platform(flags, refuse_one_gpu=False)
        if len(visible) == 1 and task.shares_one_gpu():
            flags = replace(flags, share_gpus=True)
    platform, visible, warnings = _choose_platform(flags, refuse_one_gpu)
    devices_per_rank = flags.num_devices_per_process or 1
    default_devices = len(visible) if visible and not flags.share_gpus else _CPU_RANKS
    count = flags.num_processes or max(1, default_devices // devices_per_rank)
    devices = count * devices_per_rank
    if visible:
        gpus.assign([gpus.Claim("this host", visible, devices_per_rank, share=flags.share_gpus)] * count)
    _require_memory(task.bytes_per_device(devices, platform), count, devices_per_rank, platform, len(visible))
    where = f"{min(len(visible), devices)} GPU(s)" if visible else "CPU"
    terminal.say(f"starting {count} process(es) on {where}, on loopback only")
    env = replace(flags, platform=platform, num_devices_per_process=devices_per_rank).environment()
    env |= {Variable.REPORT_FILE: "report", Variable.INTERACTIVE: str(int(sys.stderr.isatty()))}
    # At exit JAX warns of every connection that closes.
    env[Variable.LOG_LEVEL] = Variable.LOG_LEVEL.read() or "2"
    with contextlib.ExitStack() as held:
        config = _for_all_ranks(task.agreed.get("--config"), held)
        saved_winners = _for_all_ranks(Variable.WINNERS.read(), held)
        arguments = sys.argv[1:]
        if config:
            arguments.append(f"--config={config}")
        if saved_winners:
            env[Variable.WINNERS] = saved_winners
        ranks = held.enter_context(Ranks(Launch(helper_command("te_cgemm", *arguments), count, env, stdout_fd=2)))
        outcome = Supervisor(ranks).wait()
        path = ranks.folder / "report"
        report = json.loads(path.read_text(encoding="utf-8")) if outcome.status == PASSED else None
    if report is None:
        interrupted = outcome.status > 128 and outcome.rank is None
        return terminal.fail(outcome.message, outcome.status if interrupted or outcome.status == USAGE else BROKEN)
    return task.show(report | {"warnings": warnings + report["warnings"]})


def _for_all_ranks(path: str | None, held: contextlib.ExitStack) -> str | None:
    """Return a path that every rank can read. Only one process can read a pipe, so what it holds is copied."""
    if not path or not files.is_stream(Path(path)):
        return path
    data = files.read_bytes(Path(path), winners.MOST_BYTES)
    if data is None:
        raise UsageError(f"{path} holds more than {winners.MOST_BYTES >> 20} MiB. Check that it is the right file.")
    copy = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="te_cgemm-")), "piped")
    copy.write_bytes(data)
    return str(copy)


def _require_memory(device_bytes: int, count: int, devices_per_rank: int, platform: str, gpu_count: int) -> None:
    on_gpus = platform == "gpu"
    on_host = count * (_BYTES_PER_PROCESS + (0 if on_gpus else devices_per_rank * device_bytes))
    demands = [("this host's", on_host, psutil.virtual_memory().total)]
    gpu_bytes = gpus.smallest_gpu_bytes() if on_gpus else None
    if gpu_bytes:
        devices_per_gpu = math.ceil(count * devices_per_rank / gpu_count)
        demands.append(("a GPU's", device_bytes * devices_per_gpu, gpu_bytes))
    for whose, needed, capacity in demands:
        if needed > capacity:
            raise UsageError(
                f"This needs about {needed / 2**30:,.0f} GiB of {whose} {capacity / 2**30:,.0f} GiB of memory. "
                "Lower --batch-size, --seq-len, --hidden-in, --hidden-out or --num-processes."
            )


def _be_a_rank(placement: Placement, flags: JobFlags, task: Task) -> int:
    platform, visible, warnings = _choose_platform(flags, refuse_one_gpu=False)
    ids = gpus.parse_device_ids(flags.local_device_ids)
    asked_devices = flags.num_devices_per_process or gpus.devices_per_process() or len(ids or ())
    if asked_devices or len(visible) <= 1:  # Otherwise the hub decides how many GPUs each rank takes.
        own_devices = asked_devices or 1
        device_bytes = task.bytes_per_device(placement.size * own_devices, platform)
        _require_memory(device_bytes, 1, own_devices, platform, own_devices)
    terminal.reserve_stdout()
    for name, value in replace(flags, platform=platform).environment().items():
        Variable(name).write(value)
    from te_cgemm._src.hardware import devices
    from te_cgemm._src.launch import join

    guard = None
    if placement.size > 1:
        join.end_on_sigterm()
        guard = join.join(placement, ids, asked_devices or None, task.timeout, task.agreed, terminal.json_fd())
    else:
        peers.run_alone()
        devices.take_alone(ids, asked_devices or None)
    report = run_guarded(task, guard, placement.rank)
    report["warnings"] = warnings + report.get("warnings", [])
    # A rank of `_start_ranks` leaves it to that process to show the report and to decide the exit status.
    report_file = Variable.REPORT_FILE.read() if placement.launcher == OWN_LAUNCHER else None
    status = PASSED if report["ok"] or report_file else WRONG
    if placement.rank == 0 and report_file:
        Path(str(Variable.JOB_DIR.read()), report_file).write_text(json.dumps(report), encoding="utf-8")
    elif placement.rank == 0:
        status = task.show(report)
    if guard:
        guard.leave()
    return status


def run_guarded(task: Task, guard: "Guard | None" = None, rank: int = 0) -> Report:
    """Run the task with a deadline for each step. Any error becomes a `UsageError` or a `JobError`."""

    def begin(step: str) -> None:
        if rank == 0:
            terminal.say(step)
        if guard:
            guard.set_deadline(task.timeout, f"Timed out after {task.timeout:g} s in {step}")

    try:
        return task.run(begin)
    except Exception as error:
        is_too_large = isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED")
        if is_too_large or isinstance(error, UsageError | NotImplementedError):
            text = "The memory ran out. Lower the flags under Sizes." if is_too_large else str(error)
            if guard:
                guard.fail(f"cannot go on: {text}", USAGE)
            raise UsageError(text) from None
        if guard:
            guard.fail(describe(error))
        raise JobError(f"Rank 0 {describe(error)}") from None
