"""The candidates that `bench` tries on a dense layer beyond each backend by itself."""

from collections.abc import Iterator, Mapping

from jax.sharding import Mesh

from te_cgemm._src.config.xla import CONNECTED, COPY_ENGINES, SYMMETRIC_MEMORY
from te_cgemm._src.core.choice import AUTO, BACKWARD, FORWARD, Choice, everywhere
from te_cgemm._src.core.mesh import TPSP_AXIS
from te_cgemm._src.core.workload.base import Variant
from te_cgemm._src.ops.linear import backends
from te_cgemm._src.ops.linear.backends import RING
from te_cgemm._src.ops.linear.choices import backends_in, modelled_passes

WINDOWED_EINSUM = Variant(
    "windowed einsum",
    None,
    {"xla_gpu_threshold_for_windowed_einsum_mib": 0, "xla_gpu_multi_streamed_windowed_einsum": True},
)


def forward_only(choices: Mapping[str, Choice]) -> Iterator[Variant]:
    """Pair each backend that has no model with `auto`'s backward pass. It may win one pass and lose the other."""
    automatic = choices[AUTO]
    for name, own in choices.items():
        if name != AUTO and not modelled_passes(name):
            mixed = tuple((ours[FORWARD], usual[BACKWARD]) for ours, usual in zip(own, automatic, strict=True))
            if mixed not in (own, automatic):
                yield Variant(f"{name} forward", mixed)


def ring_variants(mesh: Mesh, automatic: Choice, symmetric_across_processes: bool) -> Iterator[Variant]:
    """Try `auto`'s choice if that has a ring, and otherwise the ring, under the options that speed up permutes."""
    has_ring = any(issubclass(backend, backends.named(RING)) for backend in backends_in(automatic))
    choice = automatic if has_ring else everywhere(RING, len(automatic))
    # A ring leaves no device out, so connected components cannot hang it on any JAX.
    connected = {CONNECTED: True}
    groups = mesh.devices.reshape(-1, mesh.shape[TPSP_AXIS])
    no_copies = ""
    no_symmetric_memory = ""
    if any(len({device.process_index for device in group}) > 1 for group in groups):
        no_copies = f"XLA copies only within one process. Pass --num-devices-per-process {groups.shape[1]}."
        if not symmetric_across_processes:
            no_symmetric_memory = "it may hang across processes. Pass --symmetric-memory to try it."
    if len(groups) > 1:
        yield Variant("ring with connected components", choice, connected)
    yield Variant("ring on copy engines", choice, connected | COPY_ENGINES, no_copies)
    yield Variant("ring on symmetric memory", choice, connected | SYMMETRIC_MEMORY, no_symmetric_memory)
