"""What the Hopper kernels need around `plgpu.wgmma`."""

from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import nvvm


@plgpu.inline_mgpu()
def fence_accumulator(_context: object) -> None:
    """Emit `wgmma.fence`. When ptxas has to add it after a wait, it sometimes serializes every wgmma."""
    nvvm.wgmma_fence_aligned()
