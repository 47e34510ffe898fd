"""`te-cgemm bench`."""

import dataclasses
from collections.abc import Callable

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.core import winners
from te_cgemm._src.tools import outputs
from te_cgemm._src.tools.bench.flags import BenchFlags
from te_cgemm._src.tools.commands import job, tables, terminal
from te_cgemm._src.tools.explain import pictures
from te_cgemm._src.tools.flags import Json, Timeout, spelled
from te_cgemm._src.tools.request import SpeedRequest


def bench(
    request: SpeedRequest, options: BenchFlags, flags: job.JobFlags, as_json: Json = False, timeout: Timeout = 1800
) -> int:
    """Time the backends side by side, on layers or on a whole training step."""
    options.require_suiting(request.model, request.quantize_recipe, flags.num_processes, flags.share_gpus)
    outputs.require_writable(save=options.save, plot=options.plot)
    if options.save and options.save.exists():
        if not options.save.is_file():
            raise UsageError(
                f"--save {options.save}: give a regular file, because the winners are added to those in it."
            )
        winners.read(options.save)

    def memory(devices: int, platform: str) -> int:
        return request.bytes_per_device(options.devices(devices, request.group_size), platform)

    def run(begin: Callable[[str], None]) -> job.Report:
        from te_cgemm._src.tools.bench.run import run_bench

        report = run_bench(request, options, timeout, begin, terminal.show_progress)
        if flags.share_gpus:
            report["warnings"].append("The ranks share a GPU, so these timings show nothing about overlap.")
        return report

    def draw(report: job.Report) -> None:
        if options.plot:
            bars = {tables.title_of(case): case["candidates"] for case in report["cases"]}
            heading = " ".join([f"Measured on {report['device']}.", *report["warnings"]])
            with outputs.writing(options.plot, report):
                options.plot.write_text(pictures.bars_to_svg(heading, bars), encoding="utf-8")

    agreed = spelled(request) | {"--backend": options.backend, "--rounds": options.rounds}
    task = job.Task(agreed, timeout, memory, run, tables.show_bench, suits_one_gpu=bool(request.model), draw=draw)
    if options.single_gpu:
        flags = dataclasses.replace(flags, num_processes=1)
    return job.execute(flags, task)
