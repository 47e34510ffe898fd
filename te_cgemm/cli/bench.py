"""`te-cgemm bench`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from te_cgemm import winners
from te_cgemm.benchmarks.request import Request
from te_cgemm.cli import bench_table, job, options, terminal
from te_cgemm.errors import UsageError
from te_cgemm.hardware import Hardware

_IMAGINED_TPSP = 8


def bench(
    context: typer.Context,
    layer: Annotated[options.Layer | None, typer.Option(help="Default: both.")] = None,
    collective_type: options.CollectiveType = None,
    model: options.ModelFlag = None,
    single_gpu: Annotated[
        bool, typer.Option("--single-gpu", help="One rank's share of a layer, beside whole GEMMs.")
    ] = False,
    link_gbps: Annotated[
        float | None, typer.Option(min=1, help="With --single-gpu, hold looped-back transfers to this. Default: 300.")
    ] = None,
    backend: Annotated[list[options.Backend] | None, typer.Option(help="May be repeated. Default: all.")] = None,
    dtype: options.Dtype = options.Dtype.bfloat16,
    quantize_recipe: options.QuantizeRecipe = None,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each candidate.")] = 15,
    save: Annotated[Path | None, typer.Option(help=f"Record the winners here, for {winners.VARIABLE}.")] = None,
    memory_budget: Annotated[
        int | None, typer.Option(min=1, help="The most temporary MiB that a winner may take.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the timings in this SVG file.")] = None,
    profile: Annotated[Path | None, typer.Option(help="Write a profiler trace into this folder.")] = None,
    dump_hlo: Annotated[Path | None, typer.Option(help="With --model, write the HLO into this folder.")] = None,
    min_utilization: Annotated[
        float | None, typer.Option(min=0, max=1, help="With --model, exit 1 below this.")
    ] = None,
    peak_tflops: Annotated[float | None, typer.Option(min=1e-9, help="One device's peak, if it is not known.")] = None,
    as_json: options.Json = False,
    preset: options.Preset = None,
    layers: options.Layers = None,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    hidden_in: options.HiddenIn = None,
    hidden_out: options.HiddenOut = None,
    tensor_parallel_size: options.TensorParallelSize = None,
    fsdp_size: options.FsdpSize = None,
    enable_data_parallel: options.EnableDataParallel = False,
    num_processes: options.NumProcesses = None,
    coordinator_address: options.CoordinatorAddress = None,
    process_id: options.ProcessId = None,
    local_device_ids: options.LocalDeviceIds = None,
    num_devices_per_process: options.DevicesPerProcess = None,
    platform: options.PlatformFlag = None,
    share_gpus: options.ShareGpus = False,
    timeout: options.Timeout = 1800,
) -> None:
    """Time the backends side by side, on layers or on a whole training step."""
    terminal.request_json(as_json)
    request, flags = Request.of(context.params), job.JobFlags.of(context.params)
    backends = tuple(dict.fromkeys(map(str, backend or ())))
    for clash, problem in (
        (
            single_gpu and (model or save or quantize_recipe),
            "--single-gpu takes no --model, --save or --quantize-recipe",
        ),
        (single_gpu and (num_processes or 1) > 1, "--single-gpu runs in one process"),
        (
            save and (model or share_gpus or quantize_recipe),
            "--save takes no --model, --share-gpus or --quantize-recipe",
        ),
        (link_gbps and not single_gpu, "--link-gbps needs --single-gpu"),
        (memory_budget and not save, "--memory-budget needs --save"),
        (not model and (dump_hlo or min_utilization is not None), "--dump-hlo and --min-utilization need --model"),
        (model and len(backends) > 1, "--model takes one --backend"),
    ):
        if clash:
            raise UsageError(f"{problem}.")
    terminal.require_writable("--save", save)
    terminal.require_writable("--plot", plot)
    if save and save.exists():
        winners.read(save)
    imagined = (tensor_parallel_size or _IMAGINED_TPSP) if single_gpu else None

    def run(begin: Callable[[str], None]) -> job.Report:
        from te_cgemm.benchmarks.runner import Bench

        budget = memory_budget and memory_budget << 20
        link = link_gbps * 1e9 if link_gbps else Hardware.link_bandwidth
        settings = Bench(
            request, backends, rounds, imagined, save, budget, profile, dump_hlo, peak_tflops, min_utilization, link
        )
        report = settings.run(begin, terminal.show_progress)
        report["warnings"] += ["The ranks share a GPU, so these timings show nothing about overlap."] * share_gpus
        return report

    def show(report: job.Report) -> None:
        if plot:
            plot.write_text(bench_table.to_svg(report), encoding="utf-8")
        (terminal.print_json if as_json else bench_table.show)(report)

    agreed = job.as_flags(dataclasses.asdict(request) | {"backend": backends, "rounds": rounds})
    work = job.Work(
        agreed, lambda devices, on: request.bytes_per_device(imagined or devices, on), run, show, bool(model)
    )
    raise typer.Exit(job.execute(dataclasses.replace(flags, num_processes=1) if single_gpu else flags, work))
