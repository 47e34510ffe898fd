"""What `te-cgemm check` is asked to do. It imports no JAX, so that nonsense is refused at once."""

import math
from dataclasses import dataclass

from te_cgemm.backends import AUTO
from te_cgemm.errors import UsageError

LAYERS = ("dense", "gemm", "layernorm_dense", "layernorm_mlp")
COLLECTIVES = ("all_gather", "reduce_scatter")


@dataclass(frozen=True)
class Sizes:
    dp: int
    tpsp: int
    batch: int
    sequence: int
    hidden_in: int
    hidden_out: int

    @property
    def bytes_per_device(self) -> int:
        """A generous estimate of the check's peak: the reference, ours and the operands, much of it in float32."""
        tokens = math.ceil(self.batch / self.dp) * self.sequence
        activations = tokens * (self.hidden_in + self.hidden_out) * (1 + 2 / self.tpsp)
        return int(4 * activations + 24 * self.hidden_in * self.hidden_out / self.tpsp)


@dataclass(frozen=True)
class Settings:
    """None leaves a size to the platform."""

    layers: tuple[str, ...] = ("dense", "layernorm_mlp")
    collectives: tuple[str, ...] = COLLECTIVES
    backends: tuple[str, ...] = (AUTO,)
    dtypes: tuple[str, ...] = ("bfloat16",)
    tensor_parallel_size: int | None = None
    enable_data_parallel: bool = False
    batch_size: int | None = None
    seq_len: int | None = None
    hidden_in: int | None = None
    hidden_out: int | None = None
    seed: int = 0
    quantize_recipe: str | None = None

    def sizes(self, devices: int, platform: str) -> Sizes:
        dp, tpsp = mesh_sizes(devices, self.tensor_parallel_size, self.enable_data_parallel)
        # On CPU no two sizes are equal, so that a transpose cannot hide. On GPU they are Transformer Engine's.
        unit = tpsp * (32 if self.quantize_recipe else 16)
        usual = (4, 8192, 4096, 8192) if platform == "gpu" else (4, 32 * tpsp, 3 * unit, 5 * unit)
        given = (self.batch_size, self.seq_len, self.hidden_in, self.hidden_out)
        batch, sequence, hidden_in, hidden_out = (
            size or math.ceil(default / parts) * parts
            for size, default, parts in zip(given, usual, (dp, tpsp, tpsp, tpsp), strict=True)
        )
        has_dense = bool(set(self.layers) - {"layernorm_mlp"})
        split_in = has_dense and "reduce_scatter" in self.collectives
        split_out = "layernorm_mlp" in self.layers or "all_gather" in self.collectives
        for flag, size, parts, axis in (
            ("--batch-size", batch, dp, "DP"),
            ("--hidden-in", hidden_in, tpsp if split_in else 1, "TP"),
            ("--hidden-out", hidden_out, tpsp if split_out else 1, "TP"),
        ):
            if size % parts:
                raise UsageError(f"{flag} is {size}: give a multiple of the {axis} size, {parts}.")
        return Sizes(dp, tpsp, batch, sequence, hidden_in, hidden_out)


def mesh_sizes(devices: int, tpsp: int | None, data_parallel: bool) -> tuple[int, int]:
    if tpsp is None:
        tpsp = devices // 2 if devices % 2 == 0 and (devices >= 4 or data_parallel) else devices
    if devices % tpsp:
        fitting = ", ".join(str(size) for size in range(1, devices + 1) if devices % size == 0)
        raise UsageError(f"--tensor-parallel-size {tpsp} does not divide the {devices} devices. Give one of {fitting}.")
    if data_parallel and tpsp == devices:
        raise UsageError(f"--enable-data-parallel: TP takes all {devices} devices. Lower --tensor-parallel-size.")
    return devices // tpsp, tpsp
