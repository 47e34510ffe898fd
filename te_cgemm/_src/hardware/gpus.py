"""Which GPUs a process can see, found without starting CUDA, and which of them each rank takes."""

import ctypes
import glob
import importlib.metadata
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError

INSTALL_CUDA = 'Install it with `pip install ".[cuda13]"` in the te_cgemm checkout, or `pip install "jax[cuda13]"`.'


def visible_gpus() -> list[str]:
    """Return a name for each GPU that CUDA would show this process, in CUDA's order."""
    listed = re.findall(r"^GPU \d+:.*\(UUID: (\S+)\)", _nvidia_smi("-L"), re.MULTILINE)
    listed = listed or sorted(glob.glob("/dev/nvidia[0-9]*"))  # A container may have GPUs and no nvidia-smi.
    mask = Variable.VISIBLE_GPUS.read()
    if mask is None:
        return listed
    visible = []
    for entry in map(str.strip, mask.split(",")):
        if entry.isdigit() and int(entry) < len(listed):
            visible.append(listed[int(entry)])
        elif listed and entry.startswith(("GPU-", "MIG-")):
            visible.append(next((uuid for uuid in listed if uuid.startswith(entry)), entry))
        else:
            break  # CUDA stops at the first entry that it does not know.
    return visible


def smallest_gpu_bytes() -> int | None:
    sizes = re.findall(r"\d+", _nvidia_smi("--query-gpu=memory.total", "--format=csv,noheader,nounits"))
    return min(map(int, sizes)) << 20 if sizes else None


def describe() -> list[str]:
    return _nvidia_smi("--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader").splitlines()


def compute_capabilities() -> set[float]:
    rows = re.findall(r"(\S+), (\d+\.\d+)", _nvidia_smi("--query-gpu=uuid,compute_cap", "--format=csv,noheader"))
    visible = visible_gpus()
    return {float(capability) for uuid, capability in rows if uuid in visible}


def has_nvlink() -> bool:
    return bool(nvlink_between_all())


def nvlink_between_all() -> bool | None:
    """Return whether NVLink joins all of this host's GPUs, or None with fewer than two. A bridge joins only a pair."""
    rows = [line.split()[1:] for line in _nvidia_smi("topo", "-m").splitlines() if re.match(r"GPU\d+\s", line)]
    if len(rows) < 2:
        return None
    return all(re.fullmatch(r"X|NV\d+", cell) for row in rows for cell in row[: len(rows)])


def jax_has_cuda() -> bool:
    return any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))


def nccl_version() -> tuple[int, ...] | None:
    """Return the version of the NCCL that JAX loads, which is pip's if there is one, or None if there is none."""
    for package in ("nvidia-nccl-cu13", "nvidia-nccl-cu12"):
        for found in importlib.metadata.distributions(name=package):
            return tuple(map(int, re.findall(r"\d+", found.version)[:3]))
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(code))
    except OSError:
        return None
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def allows_gpus(jax_platforms: str | None) -> bool:
    return not jax_platforms or bool({"cuda", "gpu"} & set(jax_platforms.lower().split(",")))


def usable_gpus(jax_platforms: str | None) -> tuple[list[str], bool]:
    """Return the GPUs that JAX would take, and whether there are some that it lacks the CUDA support for."""
    visible = visible_gpus() if allows_gpus(jax_platforms) else []
    if visible and not jax_has_cuda():
        return [], True
    return visible, False


def require_gpus() -> list[str]:
    gpus = visible_gpus()
    if not gpus:
        raise UsageError("--platform gpu: no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use cpu.")
    if not jax_has_cuda():
        raise UsageError(f"--platform gpu: this JAX has no CUDA support. {INSTALL_CUDA}")
    return gpus


def devices_per_process() -> int | None:
    """Return the number that the environment gives each rank, if it gives one."""
    text = Variable.DEVICES_PER_PROCESS.read() or "0"
    if not text.strip().isdecimal():
        raise UsageError(f"{Variable.DEVICES_PER_PROCESS} is {text!r}: set it to a whole number, or unset it.")
    return int(text) or None


def parse_device_ids(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = text.split(",")
    if not all(part.strip().isdecimal() for part in parts) or len(set(map(int, parts))) < len(parts):
        raise UsageError(f"--local-device-ids is {text!r}: give distinct numbers, such as 0,1.")
    return list(map(int, parts))


@dataclass(frozen=True)
class Claim:
    """What one rank sees and asks for."""

    host: str
    visible: Sequence[str]
    count: int | None = None
    ids: Sequence[int] | None = None
    share: bool = False


def assign(claims: Sequence[Claim]) -> list[list[int]]:
    """Return each rank's indices into its own visible GPUs. Ranks that see the same ones take them in turn."""
    views = [(claim.host, *claim.visible) for claim in claims]
    views_differ = len(set(views)) == len(views)
    default_count = max(1, min(len(claim.visible) for claim in claims)) if views_differ else 1
    owners: dict[tuple[str, str], int] = {}
    assigned = []
    for rank, claim in enumerate(claims):
        count = claim.count or default_count
        turn = views[:rank].count(views[rank])
        ids = list(claim.ids or range(turn * count, (turn + 1) * count))
        if claim.share and claim.visible:
            ids = [index % len(claim.visible) for index in ids]
        if max(ids) >= len(claim.visible):
            raise UsageError(
                f"There are more ranks than GPUs: rank {rank} on {claim.host} needs GPU {max(ids)}, but sees "
                f"{len(claim.visible)}. Start fewer ranks on that host, or show them more GPUs."
            )
        for index in ids:
            owner = owners.setdefault((claim.host, claim.visible[index]), rank)
            if owner != rank and not claim.share:
                raise UsageError(
                    f"Ranks {owner} and {rank} on {claim.host} would both use {claim.visible[index]}. "
                    "Give each its own with --local-device-ids or CUDA_VISIBLE_DEVICES."
                )
        assigned.append(ids)
    return assigned


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60, check=False)
    except OSError:
        return ""
    except subprocess.TimeoutExpired:
        raise UsageError("nvidia-smi gave no answer in 60 s. Check the driver, or pass --platform cpu.") from None
    return done.stdout if done.returncode == 0 else ""
