"""The bounds of a grouped GEMM's groups.

Group g has the rows from `bounds[g]` up to `bounds[g + 1]`. Later rows are padding, and may hold anything.
"""

import jax
import jax.numpy as jnp

Term = tuple[jax.Array, jax.Array, jax.Array]  # Two operands with the same rows, and the bounds of their groups.


def bounds_of(sizes: jax.Array, rows: int) -> jax.Array:
    """Return the bounds of groups of these sizes. They never decrease and never pass `rows`, whatever the sizes are."""

    def saturating_add(left: jax.Array, right: jax.Array) -> jax.Array:
        return left + jnp.minimum(right, rows - left)

    sizes = sizes.astype(jnp.promote_types(sizes.dtype, jnp.int32))
    sizes = jnp.clip(sizes, 0, rows).astype(jnp.int32)
    return jnp.pad(jax.lax.associative_scan(saturating_add, sizes), (1, 0))


def segment_of(starts: jax.Array, places: jax.Array) -> jax.Array:
    """Return, for each place, the index of the last of the sorted `starts` that is not above it."""
    return (starts[None] <= places[:, None]).sum(1, dtype=jnp.int32) - 1


def for_each_row(values: jax.Array, bounds: jax.Array, rows: int, padding: float = 0) -> jax.Array:
    """Give each row its group's value, which turns [groups, ...] into [rows, ...]."""
    return values.at[segment_of(bounds, jnp.arange(rows))].get(mode="fill", fill_value=padding)
