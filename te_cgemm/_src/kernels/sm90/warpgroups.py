"""How every Hopper kernel divides a tile among its warpgroups. Importing this does not import Pallas."""

CONSUMERS = 2  # The warpgroups of a block that run wgmma. One more warpgroup moves data.
WGMMA_M = 64  # The rows of one consumer's accumulator.
