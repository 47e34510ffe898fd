"""What all ranks know of each other's machines, and TE's bootstrap, which a process can make only once."""

import contextlib
import functools
import socket
import tempfile
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.hardware import gpus
from te_cgemm._src.hardware.exchange import all_gather
from te_cgemm._src.ops.linear.backends.te import machine, userbuffers
from te_cgemm._src.ops.linear.backends.te.userbuffers import Chunk, RankGpu

_Answer = tuple[str, list[str], RankGpu | None]  # A rank's host, its problems and its GPU.


@dataclass
class Job:
    """The ranks' machines, and the state of TE in this process."""

    problems: list[str]  # They are those of all ranks, so that all decide alike.
    hosts: list[str]
    seats: list[RankGpu] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # Empty until the user calls `collective_gemm_bootstrap`.
    chunks: set[Chunk] = field(default_factory=set)  # The chunks of the calls that have run on this backend.
    tpsp: int | None = None  # Fixed by the first call that runs on this backend.
    started_on: threading.Thread | None = None


_job: Job | None = None


def known() -> Job | None:
    """Return the job, if it is known without asking another rank. This changes nothing."""
    if _job:
        return _job
    return _job_of([_own_answer()]) if jax.process_count() == 1 else None


def is_asked_for() -> bool:
    return bool(_job and _job.options)


def survey() -> Job:
    """Return the job. The first call exchanges the ranks' answers, so all ranks must make it."""
    global _job
    _job = _job or _job_of(all_gather("te", _own_answer()))
    return _job


def claim(tpsp: int, devices: int, chunk: Chunk) -> None:
    """Register a call that runs on TE. From here on, one with another TPSP size is refused."""
    job = survey()
    if problems := start_problems(job, tpsp, devices):
        raise NotImplementedError(f'The backend "te" cannot run this call: {"; ".join(problems)}. Or use "auto".')
    job.tpsp = tpsp
    job.chunks.add(chunk)


def _own_answer() -> _Answer:
    host = socket.gethostname()
    problems = _own_problems()
    return host, problems, None if problems else _own_seat()


@functools.cache
def _own_seat() -> RankGpu | None:
    if not (capabilities := gpus.compute_capabilities()):
        return None
    return RankGpu(jax.local_devices()[0].local_hardware_id, len(gpus.visible_gpus()), min(capabilities))


def _job_of(answers: Sequence[_Answer]) -> Job:
    ranks_by_problem: dict[str, list[int]] = {}
    for rank, (_, problems, _) in enumerate(answers):
        for problem in problems:
            ranks_by_problem.setdefault(problem, []).append(rank)
    texts = [
        problem if len(ranks) == len(answers) else f"on rank {ranks[0]}, {problem}"
        for problem, ranks in ranks_by_problem.items()
    ]
    hosts = [host for host, _, _ in answers]
    seats = [RankGpu(*seat) for _, _, seat in answers if seat]
    return Job(texts, hosts, seats if len(seats) == len(answers) else [])


@functools.cache
def _own_problems() -> list[str]:
    if not machine.is_installed():
        return machine.software_problems()
    problems = _device_problems()
    if jax.local_device_count() > 1:
        problems.append(f"TE needs one device for each process, not {jax.local_device_count()}")
    if problems:
        return problems  # Importing TE takes seconds.
    if machine.breakage():
        warnings.warn(f"{machine.breakage()}. Until then, te_cgemm uses its own backends.", stacklevel=2)
    return machine.software_problems()


def _device_problems() -> list[str]:
    return ["JAX runs on CPU"] if jax.default_backend() == "cpu" else machine.hardware_problems()


def collective_gemm_bootstrap(
    num_total_devices: int | None = None,
    num_devices_per_process: int | None = None,
    process_id: int | None = None,
    tensor_parallel_size: int | None = None,
    num_max_streams: int = 3,
    compute_stream_priority: int = 0,
    communication_stream_priority: int = 0,
    num_sm_for_communication: int = 2,
    use_ce: bool = True,
    aggregate_all_gather: bool = False,
    use_cublasmp: bool = False,
) -> None:
    """Let `auto` take the backend "te", and set its options. Where TE cannot run, this changes nothing.

    Call it on all ranks, once the job is joined and before the first layer. Later it is a `RuntimeError`.

    Args:
        num_total_devices, num_devices_per_process, process_id: The job knows them. Other values are a `ValueError`.
        tensor_parallel_size: With it TE starts now, and otherwise with the first layer.
        num_max_streams, compute_stream_priority, communication_stream_priority: The CUDA streams that TE uses.
        num_sm_for_communication, use_ce: How many SMs it sets aside for transfers, and whether it uses copy engines.
        aggregate_all_gather, use_cublasmp: Whether it merges chunks of a gather, and whether it runs on cuBLASMp.
    """
    for name, given, actual in (
        ("num_total_devices", num_total_devices, jax.device_count()),
        ("num_devices_per_process", num_devices_per_process, jax.local_device_count()),
        ("process_id", process_id, jax.process_index()),
    ):
        if given not in (None, actual):
            raise ValueError(f"{name}={given}, but this job has {actual}. Leave it out, or join the job first.")
    if tensor_parallel_size is not None and (tensor_parallel_size < 1 or jax.device_count() % tensor_parallel_size):
        raise ValueError(f"tensor_parallel_size={tensor_parallel_size}: pass a divisor of {jax.device_count()}.")
    job = survey()
    if job.started_on:
        raise RuntimeError("Transformer Engine has already started. Call collective_gemm_bootstrap once, and first.")
    if use_cublasmp and not job.problems and "xla_gpu_enable_command_buffer" not in (Variable.XLA_FLAGS.read() or ""):
        raise ValueError("use_cublasmp=True needs XLA_FLAGS=--xla_gpu_enable_command_buffer=+COLLECTIVES.")
    job.options = {
        "num_max_streams": num_max_streams,
        "compute_stream_priority": compute_stream_priority,
        "communication_stream_priority": communication_stream_priority,
        "num_sm_for_communication": num_sm_for_communication,
        "use_ce": use_ce,
        "aggregate_all_gather": aggregate_all_gather,
        "use_cublasmp": use_cublasmp,
    }
    if tensor_parallel_size and not start_problems(job, tensor_parallel_size, len(job.hosts)):
        start(tensor_parallel_size)


def start_problems(job: Job, tpsp: int, devices: int) -> list[str]:
    """Return why TE cannot be started, or was started otherwise than this call needs."""
    problems = list(job.problems)
    if tpsp == 1:
        problems.append("the TPSP size is 1")
    if job.problems and machine.is_installed() and machine.breakage():
        problems.append(machine.breakage())
    if devices < len(job.hosts):
        problems.append(f"the mesh has only {devices} of the job's {len(job.hosts)} ranks")
    if any(host != job.hosts[rank - rank % tpsp] for rank, host in enumerate(job.hosts)):
        problems.append(f"a TPSP group of {tpsp} spans hosts")
    problems += userbuffers.seat_problems(job.seats, tpsp)
    if job.tpsp not in (None, tpsp):
        problems.append(f"TE serves one TPSP size in a process, and that is already {job.tpsp}, not {tpsp}")
    if job.started_on not in (None, threading.current_thread()):
        problems.append("TE serves only the thread that started it")
    if job.hosts and not job.problems and not job.started_on and _started_by_other_code():
        problems.append("TE's own collective_gemm_bootstrap was called; call te_cgemm's in its place")
    return problems


def _started_by_other_code() -> bool:
    with contextlib.suppress(RuntimeError):
        machine.gemm_module().get_cgemm_num_max_streams()
        return True
    return False


def start(tpsp: int) -> None:
    """Bootstrap TE, unless that is done. All ranks must make the first call."""
    job = survey()
    rank = jax.process_index()
    if job.started_on:
        return
    is_first_on_host = job.hosts.index(job.hosts[rank]) == rank
    may_start = userbuffers.reserve_host() if is_first_on_host else True
    if not all(all_gather("te", may_start)):
        raise NotImplementedError(
            'Another job uses the backend "te" on this host, and TE would mix them up. Use "pipeline".'
        )
    Variable.TE_TIMEOUT.write(str(userbuffers.TIMEOUT_SECONDS))
    given = Variable.NCCL_ID_FOLDER.read()
    # TE passes NCCL ids through files with fixed names, so in a shared folder two jobs would join each other.
    with tempfile.TemporaryDirectory(prefix="te_cgemm-nccl-", dir=given) as own:
        # TE waits only ten seconds for its file. This waits until all ranks are here.
        Variable.NCCL_ID_FOLDER.write(all_gather("te", own)[rank - rank % tpsp])
        try:
            machine.gemm_module().collective_gemm_bootstrap(jax.device_count(), 1, rank, tpsp, **job.options)
        finally:
            Variable.NCCL_ID_FOLDER.write(given)
        all_gather("te", None)
    job.tpsp = tpsp
    job.started_on = threading.current_thread()
