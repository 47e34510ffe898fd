"""The one door to the environment. docs/environment.md says what each variable is for."""

import enum
import os
from collections.abc import Callable


class Variable(enum.StrEnum):
    BACKEND = "TE_CGEMM_BACKEND"
    WINNERS = "TE_CGEMM_WINNERS"
    GROUPED_GEMM = "TE_CGEMM_GROUPED_GEMM"
    SHARE_GPUS = "TE_CGEMM_SHARE_GPUS"
    REDUCE_IN_FLOAT32 = "NVTE_JAX_ALL_REDUCE_IN_FP32"
    PRECISE_FP8_SUMS = "NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION"
    COORDINATOR_ADDRESS = "TE_CGEMM_COORDINATOR_ADDRESS"
    JOB_ID = "TE_CGEMM_JOB_ID"
    DEVICES_PER_PROCESS = "TE_CGEMM_DEVICES_PER_PROCESS"
    GRACE = "TE_CGEMM_GRACE_PERIOD"
    STOP_TIMEOUT = "TE_CGEMM_STOP_TIMEOUT"
    # Other programs' variables.
    JAX_COORDINATOR = "JAX_COORDINATOR_ADDRESS"
    NO_GRPC_PROXY = "no_grpc_proxy"
    VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
    PLATFORMS = "JAX_PLATFORMS"
    LOCAL_DEVICE_IDS = "JAX_LOCAL_DEVICE_IDS"
    PREEMPTION_SERVICE = "JAX_ENABLE_PREEMPTION_SERVICE"
    XLA_FLAGS = "XLA_FLAGS"
    PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
    LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
    NCCL_INTERFACE = "NCCL_SOCKET_IFNAME"
    NCCL_HOST = "NCCL_HOSTID"
    NCCL_ID_FOLDER = "NVTE_JAX_NCCL_FILE_PATH"
    TE_TIMEOUT = "UB_TIMEOUT"
    # What our own processes tell those that they start.
    RANK = "TE_CGEMM_RANK"
    SIZE = "TE_CGEMM_SIZE"
    JOB_DIR = "TE_CGEMM_JOB_DIR"
    JOINED_PID = "TE_CGEMM_JOINED_PID"
    DEADLINE = "TE_CGEMM_DEADLINE"
    REPORT_FILE = "TE_CGEMM_REPORT_FILE"
    INTERACTIVE = "TE_CGEMM_INTERACTIVE"
    RANK_FD = "TE_CGEMM_RANK_FD"
    TEST_FILES = "TE_CGEMM_TEST_FILES"

    def read(self) -> str | None:
        return os.environ.get(self)

    def is_on(self) -> bool:
        return self.read() == "1"

    def write(self, value: str | None) -> str | None:
        """Set the variable, or unset it for None, and return its previous value."""
        before = os.environ.pop(self, None)
        if value is not None:
            os.environ[self] = value
        return before

    def suggest(self, value: str) -> None:
        """Set the variable unless it is set already."""
        os.environ.setdefault(self, value)


COMPILED_IN = (
    Variable.BACKEND,
    Variable.WINNERS,
    Variable.GROUPED_GEMM,
    Variable.SHARE_GPUS,
    Variable.REDUCE_IN_FLOAT32,
    Variable.PRECISE_FP8_SUMS,
)


def whole() -> dict[str, str]:
    """Return a copy of the environment, to hand to a child process or to find a launcher's variables in."""
    return dict(os.environ)


def xla_flags() -> dict[str, str]:
    """Return the flags in XLA_FLAGS, by their names without the dashes."""
    flags = (flag.partition("=") for flag in (Variable.XLA_FLAGS.read() or "").split())
    return {name.lstrip("-"): value or "true" for name, _, value in flags}


def follow_compiled_in(note: Callable[[tuple[str | None, ...]], None]) -> None:
    """Call `note` with the values of `COMPILED_IN`, now and whenever one is set or unset.

    A jitted function that has been compiled runs none of our code, so a change must be noticed when it is made.
    """

    def changed(name: str) -> None:
        if name in COMPILED_IN:
            note(tuple(variable.read() for variable in COMPILED_IN))

    class WatchedEnviron(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            changed(name)

        def __delitem__(self, name: str) -> None:
            super().__delitem__(name)
            changed(name)

    if type(os.environ) is not dict:  # As under `mock.patch("os.environ", {...})`, which is not the environment.
        os.environ.__class__ = WatchedEnviron
    changed(COMPILED_IN[0])
