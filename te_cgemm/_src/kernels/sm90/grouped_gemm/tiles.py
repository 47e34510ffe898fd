"""The rows that the kernels multiply at once. The cost model and the buffers' sizes read them without Pallas."""

HEIGHT, MULTIPLIERS = 64, 2  # Each multiplier has that many of a tile's rows. So has a step of the outer product.
TILE = HEIGHT * MULTIPLIERS
