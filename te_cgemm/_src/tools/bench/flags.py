"""The flags that only `bench` has. This imports no JAX."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.tools.flags import Backend, flag


@dataclass(frozen=True)
class BenchFlags:
    backend: Annotated[list[Backend] | None, flag("May be repeated. Default: all.")] = None
    rounds: Annotated[int, flag("Samples of each candidate.", min=1)] = 15
    single_gpu: Annotated[bool, flag("One rank's share of a layer, beside whole GEMMs.", "--single-gpu")] = False
    link_gbps: Annotated[float | None, flag("The rate of --single-gpu's looped-back link. Default: 345.", min=1)] = None
    save: Annotated[Path | None, flag("Record the winners here, for TE_CGEMM_WINNERS.")] = None
    memory_budget: Annotated[int | None, flag("The most temporary MiB that a winner may take.", min=1)] = None
    plot: Annotated[Path | None, flag("Draw the timings in this SVG file.")] = None
    profile: Annotated[Path | None, flag("Write a profiler trace into this folder.")] = None
    dump_hlo: Annotated[Path | None, flag("With --model, write the HLO into this folder.")] = None
    min_utilization: Annotated[float | None, flag("With --model, exit 1 below this.", min=0, max=1)] = None
    peak_tflops: Annotated[float | None, flag("One device's peak, if it is not known.", min=1e-9)] = None
    symmetric_memory: Annotated[bool, flag("Try the ring on it across processes too.", "--symmetric-memory")] = False

    def require_suiting(self, model: str | None, recipe: str | None, processes: int | None, share_gpus: bool) -> None:
        """Raise a `UsageError` if these flags clash with each other, or with the given ones of the command."""
        if self.single_gpu and (model or self.save or recipe):
            raise UsageError("--single-gpu takes no --model, --save or --quantize-recipe.")
        if self.single_gpu and (processes or 1) > 1:
            raise UsageError("--single-gpu runs in one process.")
        if self.save and share_gpus:
            raise UsageError("--save takes no --share-gpus.")
        if self.link_gbps and not self.single_gpu:
            raise UsageError("--link-gbps needs --single-gpu.")
        if self.symmetric_memory and (self.backend or model or self.single_gpu):
            raise UsageError("--symmetric-memory takes no --backend, --model or --single-gpu.")
        if self.memory_budget and not self.save:
            raise UsageError("--memory-budget needs --save.")
        if self.dump_hlo and not model:
            raise UsageError("--dump-hlo needs --model.")
        if self.min_utilization is not None and not model:
            raise UsageError("--min-utilization needs --model.")
        if model and len(self.backend or ()) > 1:
            raise UsageError("--model takes one --backend.")

    @property
    def memory_bytes(self) -> int | None:
        return self.memory_budget and self.memory_budget << 20

    def devices(self, real: int, tpsp: int | None) -> int:
        """Return the number of devices in the mesh, which with --single-gpu is the size of one mock TPSP group."""
        return (tpsp or 8) if self.single_gpu else real
