"""Running a command's work on every rank: either start the ranks, or be one of them."""

import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import psutil

from te_cgemm import gpus
from te_cgemm.cli import terminal
from te_cgemm.errors import BROKEN, PASSED, USAGE, WRONG, JobError, UsageError
from te_cgemm.launch.guard import Guard, describe_exception, helper_command
from te_cgemm.launch.placement import OWN_LAUNCHER, Placement, discover, parse_device_ids
from te_cgemm.launch.ranks import Launch, Ranks
from te_cgemm.launch.supervisor import Supervisor

Report = dict[str, Any]
_CPU_RANKS = 4
_BYTES_PER_PROCESS = 300 << 20
_REPORT_FILE = "TE_CGEMM_REPORT_FILE"


@dataclass(frozen=True)
class JobFlags:
    num_processes: int | None
    coordinator_address: str | None
    process_id: int | None
    local_device_ids: str | None
    num_devices_per_process: int | None
    platform: str | None
    share_gpus: bool
    timeout: float

    @staticmethod
    def of(params: Mapping[str, Any]) -> "JobFlags":
        return JobFlags(**{field.name: params[field.name] for field in fields(JobFlags)})

    @property
    def device_ids(self) -> list[int] | None:
        return parse_device_ids(self.local_device_ids)


@dataclass(frozen=True)
class Work:
    agreed: Mapping[str, Any]  # What all ranks must have been asked alike.
    bytes_per_device: Callable[[int, str], int]  # From the device count and platform. Raises if they do not suit.
    run: Callable[[Callable[[str], None]], Report]  # Calls its argument with the name of each step that it begins.
    show: Callable[[Report], None]
    suits_one_gpu: bool = False
    shares_one_gpu: Callable[[], bool] = lambda: False  # As if with --share-gpus. Asked only if there is one GPU.


def as_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {f"--{name.replace('_', '-')}": value for name, value in settings.items()}


def execute(flags: JobFlags, work: Work) -> int:
    """The command's exit status."""
    placement = discover(flags.coordinator_address, flags.num_processes, flags.process_id)
    if placement is None:
        return _start_ranks(flags, work)
    if placement.rank > 0:
        terminal.request_json(False)
    return _be_a_rank(placement, flags, work)


def _choose_platform(flags: JobFlags, refuse_one_gpu: bool) -> tuple[str, list[str], list[str]]:
    """The platform, its GPUs, and warnings for the result."""
    if flags.platform == "cpu" or (flags.platform is None and not gpus.allows_gpus(os.environ.get("JAX_PLATFORMS"))):
        return "cpu", [], []
    if flags.platform == "gpu" or flags.share_gpus:
        return "gpu", gpus.require_gpus(), []
    visible = gpus.visible_gpus()
    if visible and not gpus.jax_has_cuda():
        return (
            "cpu",
            [],
            [f"Only CPUs were used: this machine has GPUs, but its JAX has no CUDA support. {gpus.INSTALL_CUDA}"],
        )
    if len(visible) == 1 and refuse_one_gpu:
        return "cpu", [], ["Only CPUs were used: there is one GPU. To run 4 ranks on it, pass --share-gpus."]
    return ("gpu" if visible else "cpu"), visible, []


def _start_ranks(flags: JobFlags, work: Work) -> int:
    if flags.local_device_ids is not None:
        raise UsageError("--local-device-ids is for one rank, with --process-id. Use CUDA_VISIBLE_DEVICES instead.")
    refuse_one_gpu = flags.num_processes != 1 and not work.suits_one_gpu
    if refuse_one_gpu and len(_choose_platform(flags, False)[1]) == 1 and work.shares_one_gpu():
        flags = replace(flags, share_gpus=True)
    platform, visible, warnings = _choose_platform(flags, refuse_one_gpu)
    each = flags.num_devices_per_process or 1
    count = flags.num_processes or max(1, (len(visible) if visible and not flags.share_gpus else _CPU_RANKS) // each)
    if visible:
        gpus.assign([gpus.Claim("this host", visible, each, share=flags.share_gpus)] * count)
    _require_memory(work.bytes_per_device(count * each, platform), count, each, platform, len(visible))
    on = f"{min(len(visible), count * each)} GPU(s)" if visible else "CPU"
    terminal.say(f"starting {count} process(es) on {on}, on loopback only")
    env = {
        "JAX_PLATFORMS": "cuda,cpu" if visible else "cpu",
        "TE_CGEMM_DEVICES_PER_PROCESS": str(each),
        _REPORT_FILE: "report",
    }
    env |= {"TE_CGEMM_SHARE_GPUS": "1"} if flags.share_gpus else {}
    env |= {terminal.INTERACTIVE: "1"} if sys.stderr.isatty() else {}
    # At exit JAX warns of every connection that closes.
    env["TF_CPP_MIN_LOG_LEVEL"] = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "2")
    with Ranks(Launch(helper_command("te_cgemm", *sys.argv[1:]), count, env, stdout_fd=2)) as ranks:
        outcome, path = Supervisor(ranks).wait(), ranks.folder / "report"
        ranks.stop()
        report = json.loads(path.read_text(encoding="utf-8")) if outcome.status == PASSED else None
    if report is None:
        interrupted = outcome.status > 128 and outcome.rank is None
        return terminal.fail(outcome.message, outcome.status if interrupted or outcome.status == USAGE else BROKEN)
    work.show(report | {"warnings": warnings + report["warnings"]})
    return PASSED if report["ok"] else WRONG


def _require_memory(device_bytes: int, count: int, each: int, platform: str, gpu_count: int) -> None:
    on_gpus = platform == "gpu"
    on_host = count * (_BYTES_PER_PROCESS + (0 if on_gpus else each * device_bytes))
    demands = [("this host's", on_host, psutil.virtual_memory().total)]
    if on_gpus and (capacity := gpus.smallest_gpu_bytes()):
        demands.append(("a GPU's", device_bytes * -(-count * each // gpu_count), capacity))
    for whose, needed, capacity in demands:
        if needed > capacity:
            raise UsageError(
                f"This needs about {needed / 2**30:,.0f} GiB of {whose} {capacity / 2**30:,.0f} GiB of memory. "
                "Lower --batch-size, --seq-len, --hidden-in, --hidden-out or --num-processes."
            )


def _be_a_rank(placement: Placement, flags: JobFlags, work: Work) -> int:
    platform, visible, warnings = _choose_platform(flags, refuse_one_gpu=False)
    each = (
        flags.num_devices_per_process
        or int(os.environ.get("TE_CGEMM_DEVICES_PER_PROCESS", 0))
        or len(flags.device_ids or ())
    )
    if each or len(visible) <= 1:  # Otherwise the hub decides how many GPUs each rank takes.
        _require_memory(
            work.bytes_per_device(placement.size * (each or 1), platform), 1, each or 1, platform, each or 1
        )
    terminal.reserve_stdout()
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if visible else "cpu"
    if flags.share_gpus:
        os.environ["TE_CGEMM_SHARE_GPUS"] = "1"
    from te_cgemm.launch import join

    guard = None
    if placement.size > 1:
        guard = join.join(placement, flags.device_ids, each or None, flags.timeout, work.agreed, terminal.json_fd())
    else:
        join.take_devices_alone(flags.device_ids, each or None)
    report = _run_guarded(work, guard, placement, flags.timeout)
    report["warnings"] = warnings + report.get("warnings", [])
    for_parent = placement.launcher == OWN_LAUNCHER and _REPORT_FILE in os.environ
    if placement.rank == 0 and for_parent:
        Path(os.environ["TE_CGEMM_JOB_DIR"], os.environ[_REPORT_FILE]).write_text(json.dumps(report), encoding="utf-8")
    elif placement.rank == 0:
        work.show(report)
    if guard:
        guard.leave()
    return PASSED if report["ok"] or for_parent else WRONG


def _run_guarded(work: Work, guard: Guard | None, placement: Placement, timeout: float) -> Report:
    def begin(step: str) -> None:
        if placement.rank == 0:
            terminal.say(step)
        if guard:
            guard.set_deadline(timeout, f"Timed out after {timeout:g} s in {step}")

    try:
        return work.run(begin)
    except (UsageError, NotImplementedError) as error:
        if guard:
            guard.fail(f"cannot go on: {error}", USAGE)
        raise UsageError(str(error)) from None
    except Exception as error:
        if guard:
            guard.fail(describe_exception(error))
        raise JobError(f"Rank 0 {describe_exception(error)}") from None
