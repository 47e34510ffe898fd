"""`te-cgemm check`."""

import dataclasses
from collections.abc import Callable

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core.choice import AUTO
from te_cgemm._src.core.registry import backend_names, status_of
from te_cgemm._src.tools.commands import job, tables
from te_cgemm._src.tools.flags import Json, Timeout, spelled
from te_cgemm._src.tools.request import CheckRequest


def check(
    request: CheckRequest,
    flags: job.JobFlags,
    as_json: Json = False,
    timeout: Timeout = 600,
) -> int:
    """Compare each collective layer's output and gradients with plain XLA's and with a float64 oracle.

    Starts one process for each GPU if there are two or more, else four on CPU. Under a launcher it joins that job.
    """
    names = request.backend or [Variable.BACKEND.read() or AUTO]
    if unknown := set(names) - {AUTO, *backend_names()}:
        raise UsageError(
            f"{Variable.BACKEND} is {unknown.pop()!r}: set it to one of {', '.join((AUTO, *backend_names()))}."
        )
    request = dataclasses.replace(request, backend=names)

    def run(begin: Callable[[str], None]) -> job.Report:
        from te_cgemm._src.tools.check.run import run_check

        return run_check(request, begin)

    def shares_one_gpu() -> bool:
        return any(status_of(name).checks_on_one_gpu for name in names if name != AUTO)

    agreed = spelled(request) | {Variable.REDUCE_IN_FLOAT32: Variable.REDUCE_IN_FLOAT32.is_on()}
    task = job.Task(agreed, timeout, request.bytes_per_device, run, tables.show_check, shares_one_gpu=shares_one_gpu)
    return job.execute(flags, task)
