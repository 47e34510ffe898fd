"""`te-cgemm explain`."""

import dataclasses
import enum
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from te_cgemm.benchmarks.request import Request
from te_cgemm.cli import job, options, terminal
from te_cgemm.errors import PASSED, WRONG, UsageError
from te_cgemm.hardware import Hardware
from te_cgemm.launch.placement import discover
from te_cgemm.schedule import pictures, table

_TARGET_DEVICES = 8
_USUAL = Hardware()


class Target(enum.StrEnum):
    h100 = enum.auto()


def _figure(text: str, least: float = 1e-6) -> Any:
    return typer.Option(min=least, help=text, rich_help_panel="Hardware")


def explain(
    context: typer.Context,
    hlo: Annotated[Path | None, typer.Option(help="Read this dump of optimized HLO, and compile nothing.")] = None,
    target: Annotated[
        Target | None, typer.Option(help="Compile for -n of these GPUs (8 by default), with none present.")
    ] = None,
    layer: Annotated[options.Layer | None, typer.Option(help="Default: layernorm_mlp.")] = None,
    collective_type: options.CollectiveType = None,
    model: options.ModelFlag = None,
    forward_only: Annotated[bool, typer.Option("--forward-only", help="Leave out a layer's backward pass.")] = False,
    backend: Annotated[options.Backend | None, typer.Option(help="Default: auto.")] = None,
    dtype: options.Dtype = options.Dtype.bfloat16,
    quantize_recipe: options.QuantizeRecipe = None,
    timeline: Annotated[
        Path | None, typer.Option(help="Draw the schedule, above plain XLA's, in this SVG file.")
    ] = None,
    trace: Annotated[Path | None, typer.Option(help="Write the schedule to this file, for Perfetto.")] = None,
    max_exposed: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit 1 if more than this share of the step waits for the link.")
    ] = None,
    as_json: options.Json = False,
    tflops: Annotated[float, _figure("Of a large 16-bit GEMM.")] = _USUAL.flops / 1e12,
    memory_gbps: Annotated[float, _figure("GB/s to the GPU's memory.")] = _USUAL.memory_bandwidth / 1e9,
    link_gbps: Annotated[float, _figure("GB/s over the link, one way.")] = _USUAL.link_bandwidth / 1e9,
    transfer_us: Annotated[float, _figure("The latency of a transfer.", 0)] = round(_USUAL.transfer_latency * 1e6),
    kernel_us: Annotated[float, _figure("The latency of a kernel.", 0)] = round(_USUAL.kernel_latency * 1e6),
    preset: options.Preset = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    fsdp_size: options.FsdpSize = None,
    enable_data_parallel: options.EnableDataParallel = False,
    layers: options.Layers = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    hidden_in: options.HiddenIn = None,
    hidden_out: options.HiddenOut = None,
    platform: options.PlatformFlag = None,
    share_gpus: options.ShareGpus = False,
    num_processes: options.NumProcesses = None,
    num_devices_per_process: options.DevicesPerProcess = None,
    coordinator_address: options.CoordinatorAddress = None,
    process_id: options.ProcessId = None,
    local_device_ids: options.LocalDeviceIds = None,
    timeout: options.Timeout = 1800,
) -> None:
    """Show which transfers are hidden behind which GEMMs. Every time is modelled from the compiled schedule."""
    terminal.request_json(as_json)
    request = Request.of(context.params)
    request = dataclasses.replace(
        request, collective_type=request.collective_type or ("all_gather" if layer == "dense" else None)
    )
    hardware = Hardware(tflops * 1e12, memory_gbps * 1e9, link_gbps * 1e9, kernel_us / 1e6, transfer_us / 1e6)
    if (hlo and (target or model or layer)) or (model and forward_only):
        raise UsageError("--hlo takes no --target, --model or --layer, and --model takes no --forward-only.")
    terminal.require_writable("--timeline", timeline)
    terminal.require_writable("--trace", trace)
    if backend:
        os.environ["TE_CGEMM_BACKEND"] = backend

    def judged(report: job.Report) -> job.Report:
        return {"ok": max_exposed is None or report["exposed_fraction"] <= max_exposed, **report}

    def run(begin: Callable[[str], None]) -> job.Report:
        import jax

        from te_cgemm.benchmarks.explaining import explain_request
        from te_cgemm.schedule.target import h100_devices

        begin("compiling")
        devices = h100_devices(num_processes or _TARGET_DEVICES) if target else jax.devices()
        return judged(explain_request(request, devices, not forward_only, hardware, offline=bool(target)))

    def show(report: job.Report) -> None:
        lanes = {
            title: each["spans"] for title, each in (("te_cgemm", report), ("plain XLA", report.get("plain"))) if each
        }
        for path, draw in ((timeline, pictures.to_svg), (trace, pictures.to_trace)):
            if path:
                path.write_text(draw(lanes), encoding="utf-8")
        (terminal.print_json if as_json else _show_table)(report)

    def no_memory(devices: int, platform: str) -> int:
        request.shapes(devices, platform)
        return 0  # Nothing is run.

    if not (hlo or target):
        work = job.Work(job.as_flags(dataclasses.asdict(request)), no_memory, run, show)
        raise typer.Exit(job.execute(job.JobFlags.of(context.params), work))
    if (placement := discover()) and placement.rank > 0:
        return
    if target:
        request.shapes(num_processes or _TARGET_DEVICES, "gpu")
        os.environ["JAX_PLATFORMS"] = "cpu"
    report = judged(_read(hlo, hardware)) if hlo else run(terminal.say)
    show(report)
    raise typer.Exit(PASSED if report["ok"] else WRONG)


def _read(path: Path, hardware: Hardware) -> job.Report:
    from te_cgemm.schedule.explanation import Explanation
    from te_cgemm.schedule.hlo import read_dump
    from te_cgemm.schedule.timeline import simulate

    return Explanation(simulate(read_dump(path), hardware, {}), hardware).to_json()


def _show_table(report: job.Report) -> None:
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 160)
    table.show(report, console)
    if plain := report.get("plain"):
        console.print(
            f"Plain XLA: {plain['seconds'] * 1e6:,.0f} us and a peak of {plain['memory']['peak_bytes'] >> 20:,} MiB. "
            f"Modelled speed-up on {report['device']}, mesh {report['mesh']}: {report['speedup']:.2f}x."
        )
        if plain["warnings"]:
            console.print("WARNING: Plain XLA's step does not fit, so this speed-up says little.", style="bold yellow")
    if not report["ok"]:
        console.print("FAILED: more of the step is exposed than --max-exposed allows.", style="bold red")
