"""`te-cgemm explain`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from te_cgemm._src.config.environment import Variable
from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.config.hardware import Hardware
from te_cgemm._src.launch.placement import discover
from te_cgemm._src.tools import outputs
from te_cgemm._src.tools.commands import job, tables
from te_cgemm._src.tools.explain import pictures
from te_cgemm._src.tools.flags import Backend, Json, Timeout, flag, spelled
from te_cgemm._src.tools.hlo import read_dump
from te_cgemm._src.tools.request import SpeedRequest

_MOST_BYTES, _MOST_DEVICES = 1 << 46, 1 << 14  # A step need not fit to be explained, but XLA's integers must hold it.


def _figure(text: str, least: float = 1e-6) -> Any:
    return flag(text, panel="Hardware", min=least)


def explain(
    request: SpeedRequest,
    flags: job.JobFlags,
    hlo: Annotated[Path | None, flag("Read this dump of optimized HLO, and compile nothing.")] = None,
    target: Annotated[Literal["h100"] | None, flag("Compile for -n of these (8 by default), with no GPU.")] = None,
    forward_only: Annotated[bool, flag("Leave out a layer's backward pass.", "--forward-only")] = False,
    backend: Annotated[Backend | None, flag("Default: auto.")] = None,
    timeline: Annotated[Path | None, flag("Draw the schedule, above plain XLA's, in this SVG file.")] = None,
    trace: Annotated[Path | None, flag("Write the schedule to this file, for Perfetto.")] = None,
    max_exposed: Annotated[float | None, flag("Exit 1 if more of the step waits for the link.", min=0, max=1)] = None,
    allow_unpriced: Annotated[list[str] | None, flag("Let this op pass --max-exposed. May be repeated.")] = None,
    details: Annotated[bool, flag("List every collective, and each choice of backend.", "--details")] = False,
    as_json: Json = False,
    tflops: Annotated[float, _figure("Of a large 16-bit GEMM.")] = Hardware.flops / 1e12,
    memory_gbps: Annotated[float, _figure("GB/s to the GPU's memory.")] = Hardware.memory_bandwidth / 1e9,
    link_gbps: Annotated[float, _figure("GB/s over the link, one way.")] = Hardware.link_bandwidth / 1e9,
    transfer_us: Annotated[float, _figure("The latency of a transfer.", 0)] = round(Hardware.transfer_latency * 1e6),
    kernel_us: Annotated[float, _figure("The latency of a kernel.", 0)] = round(Hardware.kernel_latency * 1e6),
    timeout: Timeout = 1800,
) -> int:
    """Show which transfers are hidden behind which GEMMs. Every time is modelled from the compiled schedule."""
    hardware = Hardware(tflops * 1e12, memory_gbps * 1e9, link_gbps * 1e9, kernel_us / 1e6, transfer_us / 1e6)
    if (hlo and (target or request.model or request.layer or request.config)) or (request.model and forward_only):
        raise UsageError("--hlo takes no --target, --model, --layer or --config, and --model takes no --forward-only.")
    outputs.require_writable(timeline=timeline, trace=trace)
    Variable.BACKEND.write(backend or Variable.BACKEND.read())

    def run(begin: Callable[[str], None]) -> job.Report:
        import jax

        from te_cgemm._src.tools.built_in import explain_request
        from te_cgemm._src.tools.explain.explanation import Explanation, gate
        from te_cgemm._src.tools.explain.target import h100_devices
        from te_cgemm._src.tools.explain.timeline import simulate

        if module:
            report = Explanation(simulate(module, hardware, {}), hardware).to_json()
        else:
            begin("compiling")
            devices = h100_devices(count) if target else jax.devices()
            report = explain_request(request, devices, not forward_only, hardware)
        fault = max_exposed is not None and gate(report, max_exposed, allow_unpriced or (), "--allow-unpriced")
        return {"ok": not fault, "failures": [fault] if fault else [], **report}

    def draw(report: job.Report) -> None:
        for path, to_text in ((timeline, pictures.to_svg), (trace, pictures.to_trace)):
            if path:
                with outputs.writing(path, report):
                    path.write_text(to_text(pictures.panels(report, report.get("plain"))), encoding="utf-8")

    def memory(devices: int, platform: str) -> int:
        if (needed := request.bytes_per_device(devices, platform)) > _MOST_BYTES:
            raise UsageError(f"This needs about {needed >> 40:,} TiB on each device. Lower the flags under Sizes.")
        return 0  # Nothing is run.

    work = job.Work(
        spelled(request), timeout, memory, run, partial(tables.show_explanation, details=details), draw=draw
    )
    if (hlo or target) and (placement := discover()) and placement.rank > 0:
        return 0
    module, count = hlo and read_dump(hlo), flags.num_processes or 8
    if target:
        if count > _MOST_DEVICES:
            raise UsageError(f"-n is {count}: give at most {_MOST_DEVICES} devices to compile for.")
        memory(count, "gpu")
        Variable.PLATFORMS.write("cpu")
    return work.show(job.run_guarded(work)) if hlo or target else job.execute(flags, work)
