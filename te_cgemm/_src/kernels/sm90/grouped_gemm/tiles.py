"""The rows that the kernels multiply at once. The cost model and the buffers' sizes read them without Pallas."""

from te_cgemm._src.kernels.sm90.warpgroups import CONSUMERS, WGMMA_M

TILE = CONSUMERS * WGMMA_M  # The rows of a tile of the result.
OUTER_TILE_K = 64  # The rows of its operands that the outer product sums in one step.
