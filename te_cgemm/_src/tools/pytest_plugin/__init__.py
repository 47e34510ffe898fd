"""The hooks that run tests marked `ranks` on several processes."""

import contextlib

import pytest

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import JobError, UsageError
from te_cgemm._src.hardware.gpus import parse_device_ids
from te_cgemm._src.launch.placement import discover
from te_cgemm._src.tools.pytest_plugin.controller import Controller
from te_cgemm._src.tools.pytest_plugin.marks import DEFAULT_RANKS, DEFAULT_TIMEOUT_S, MARK
from te_cgemm._src.tools.pytest_plugin.rank import LaunchedRank, Worker


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("te_cgemm", "tests on several ranks")
    for flag, settings in {
        "--num-processes": {"type": int, "help": f"How many ranks run the marked tests. Default: {DEFAULT_RANKS}."},
        "--coordinator-address": {"help": "Rank 0's HOST:PORT, for ranks started by hand."},
        "--process-id": {"type": int, "help": "This process's rank, for ranks started by hand."},
        "--local-device-ids": {"help": "This rank's GPUs, such as 0,1."},
        "--share-gpus": {"action": "store_true", "help": "Let ranks share a GPU."},
        "--ranks-timeout": {"type": float, "default": DEFAULT_TIMEOUT_S, "help": "Seconds to join, and for each test."},
    }.items():
        with contextlib.suppress(ValueError):  # The suite has its own flag of that name, which serves as well.
            group.addoption(flag, **settings)  # type: ignore[arg-type]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{MARK}(count=None, timeout=None): run the test on several processes")
    if config.option.help or config.option.collectonly:
        return
    size = _optional_int(config.getoption("--num-processes"))
    rank = _optional_int(config.getoption("--process-id"))
    try:
        placement = discover(config.getoption("--coordinator-address"), size, rank)
        device_ids = parse_device_ids(config.getoption("--local-device-ids"))
        if placement is None:
            config.pluginmanager.register(Controller(config, size))
        else:
            role = Worker if Variable.TEST_FILES.read() else LaunchedRank
            config.pluginmanager.register(role(config, placement, device_ids))
    except (UsageError, JobError) as error:
        raise pytest.UsageError(str(error)) from None


def _optional_int(value: str | int | None) -> int | None:
    return None if value is None else int(value)
