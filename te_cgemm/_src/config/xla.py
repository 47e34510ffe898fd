"""The XLA settings that we recommend, and those that we know to help a step without our layers."""

from typing import Any

from te_cgemm._src.compat.compiling import accepts_compiler_option

Options = dict[str, Any]

# Collectives within a host get a stream of their own, and so do not queue behind those that cross the network.
_TWO_STREAMS = {"xla_gpu_collective_domain_assignment": "scale_up_fabric"}
# Pipelining moves a scanned layer's FSDP collectives into its neighbours. JAX 0.11 renamed its options.
_PIPELINED = ("all_gather", "reduce_scatter", "all_reduce")
_RECOMMENDED: Options = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    **_TWO_STREAMS,
    **{f"xla_gpu_enable_pipelined_{name}": True for name in _PIPELINED},
    **{f"xla_gpu_pipeline_{name}": "COLLECTIVE_PIPELINING_MODE_ON" for name in _PIPELINED},
}
# XLA runs one collective beside a kernel, so a layer's FSDP gathers hide best as one. Without FSDP, merging delays.
_MERGED_GATHERS: Options = {
    "xla_gpu_all_gather_combine_threshold_bytes": 256 << 20,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
}
# XLA copies directly only if one process drives all of a permute's devices, and by default it counts the whole job's.
COPY_ENGINES: Options = {
    "xla_gpu_collective_permute_mode": "COLLECTIVES_PEER_MEMORY",
    "xla_gpu_collective_permute_connected_components": True,
}
_TWO_AT_ONCE: Options = {
    "xla_gpu_experimental_parallel_collective_overlap_limit": 2,
    "xla_gpu_experimental_parallel_scale_up_collective_overlap_limit": 2,
}
_FOR_PLAIN: tuple[Options, ...] = (
    _TWO_AT_ONCE,
    _TWO_AT_ONCE | {"xla_gpu_enable_analytical_sol_latency_estimator": False},
)
# With two layers in a trip of a loop, gathered weights need no copy from one trip to the next.
_UNROLLED: Options = {"xla_gpu_enable_while_loop_double_buffering": True}


def compiler_options(*, fsdp: bool = False, copy_engines: bool = False) -> dict[str, Any]:
    """Settings for the outermost `jax.jit(step, compiler_options=...)`, limited to those that this XLA accepts.

    Args:
        fsdp: Whether to merge a layer's FSDP gathers too, and unroll a scan once. Without FSDP that gains nothing.
        copy_engines: Whether the ring's transfers use the GPUs' copy engines, and so take no SMs from its GEMMs. XLA
            does that only where one process drives a whole TPSP group. `te-cgemm bench` shows whether it is faster.
    """
    for_fsdp = _MERGED_GATHERS | (_UNROLLED if has_two_streams() else {})  # On one stream, unrolling exposes more.
    return _accepted(_RECOMMENDED | (for_fsdp if fsdp else {}) | (COPY_ENGINES if copy_engines else {}))


def tunings_for_plain(has_loop: bool) -> list[Options]:
    """What a user without our layers might add. Which is best differs from step to step."""
    return [_accepted(each) for each in (*_FOR_PLAIN, *[_UNROLLED] * has_loop)]


def has_two_streams() -> bool:
    return bool(_accepted(_TWO_STREAMS))


def _accepted(options: Options) -> Options:
    return {name: value for name, value in options.items() if accepts_compiler_option(name, value)}
