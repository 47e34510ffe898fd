"""The compiler options under which `bench` also tries the ring. A layer cannot set them, so none is ever saved."""

from collections.abc import Iterator
from typing import NamedTuple

from jax.sharding import Mesh

from te_cgemm._src.config.xla import CONNECTED, COPY_ENGINES, SYMMETRIC_MEMORY, Options
from te_cgemm._src.partition.mesh import TPSP_AXIS


class RingOptions(NamedTuple):
    name: str
    options: Options
    obstacle: str = ""  # Why it is left out, with the remedy.


def ring_options(mesh: Mesh, symmetric_across_processes: bool) -> Iterator[RingOptions]:
    # A ring leaves no device out, so connected components cannot hang it on any JAX.
    connected = {CONNECTED: True}
    groups = mesh.devices.reshape(-1, mesh.shape[TPSP_AXIS])
    no_copies = no_symmetric_memory = ""
    if any(len({device.process_index for device in group}) > 1 for group in groups):
        no_copies = f"XLA copies only within one process. Pass --num-devices-per-process {groups.shape[1]}."
        if not symmetric_across_processes:
            no_symmetric_memory = "it may hang across processes. Pass --symmetric-memory to try it."
    if len(groups) > 1:
        yield RingOptions("ring with connected components", connected)
    yield RingOptions("ring on copy engines", connected | COPY_ENGINES, no_copies)
    yield RingOptions("ring on symmetric memory", connected | SYMMETRIC_MEMORY, no_symmetric_memory)
