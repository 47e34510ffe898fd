"""`te-cgemm check`."""

import dataclasses
import enum
import os
from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from te_cgemm.backends import AUTO, LISTED, named
from te_cgemm.checking.settings import COLLECTIVES, Settings
from te_cgemm.cli import job, options, terminal
from te_cgemm.cli.check_table import show_table
from te_cgemm.errors import UsageError


class Layer(enum.StrEnum):
    dense = enum.auto()
    gemm = enum.auto()
    layernorm_dense = enum.auto()
    layernorm_mlp = enum.auto()


def check(
    context: typer.Context,
    layer: Annotated[
        list[Layer] | None, typer.Option(help="May be repeated. Default: dense and layernorm_mlp.")
    ] = None,
    collective_type: options.CollectiveType = None,
    backend: Annotated[
        list[options.Backend] | None, typer.Option(help="May be repeated. Default: all that auto may pick here.")
    ] = None,
    dtype: Annotated[list[options.Dtype] | None, typer.Option(help="May be repeated. Default: bfloat16.")] = None,
    quantize_recipe: options.QuantizeRecipe = None,
    seed: Annotated[int, typer.Option(min=0, help="Chooses the operands and cotangents.")] = 0,
    enable_result_check: Annotated[bool, typer.Option("--enable-result-check", help="Always on.")] = False,
    as_json: options.Json = False,
    tensor_parallel_size: options.TensorParallelSize = None,
    enable_data_parallel: options.EnableDataParallel = False,
    batch_size: options.BatchSize = None,
    seq_len: options.SeqLen = None,
    hidden_in: options.HiddenIn = None,
    hidden_out: options.HiddenOut = None,
    num_processes: options.NumProcesses = None,
    coordinator_address: options.CoordinatorAddress = None,
    process_id: options.ProcessId = None,
    local_device_ids: options.LocalDeviceIds = None,
    num_devices_per_process: options.DevicesPerProcess = None,
    platform: options.PlatformFlag = None,
    share_gpus: options.ShareGpus = False,
    timeout: options.Timeout = 600,
) -> None:
    """Compare each collective layer's output and gradients with plain XLA's and with a float64 oracle.

    Starts one process for each GPU if there are two or more, else four on CPU. Under a launcher it joins that job.
    """
    terminal.request_json(as_json)
    backends = _names(backend or [os.environ.get("TE_CGEMM_BACKEND") or AUTO])
    if unknown := set(backends) - {AUTO, *LISTED}:
        raise UsageError(f"TE_CGEMM_BACKEND is {unknown.pop()!r}: set it to one of {', '.join((AUTO, *LISTED))}.")
    settings = Settings(
        layers=_names(layer or (["dense"] if collective_type else Settings.layers)),
        collectives=_names([collective_type] if collective_type else COLLECTIVES),
        backends=backends,
        dtypes=_names(dtype or Settings.dtypes),
        tensor_parallel_size=tensor_parallel_size,
        enable_data_parallel=enable_data_parallel,
        batch_size=batch_size,
        seq_len=seq_len,
        hidden_in=hidden_in,
        hidden_out=hidden_out,
        seed=seed,
        quantize_recipe=quantize_recipe and quantize_recipe.value,
    )

    def run(begin: Callable[[str], None]) -> job.Report:
        from te_cgemm.checking.runner import run_check

        report = run_check(settings, lambda name: begin(f"checking {name}"))
        alone = report["mesh"]["tensor_sequence"] == 1
        report["warnings"] += ["The TPSP size is 1, so no all-gather or reduce-scatter was checked."] * alone
        return report

    agreed = job.as_flags(dataclasses.asdict(settings))
    work = job.Work(
        agreed | {"NVTE_JAX_ALL_REDUCE_IN_FP32": os.environ.get("NVTE_JAX_ALL_REDUCE_IN_FP32") == "1"},
        lambda devices, platform: settings.sizes(devices, platform).bytes_per_device,
        run,
        terminal.print_json if as_json else show_table,
        shares_one_gpu=lambda: any(named(name).checks_on_one_gpu for name in backends if name != AUTO),
    )
    raise typer.Exit(job.execute(job.JobFlags.of(context.params), work))


def _names(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(str, values)))
