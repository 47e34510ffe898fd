"""Group g has the rows from `bounds[g]` up to `bounds[g + 1]`. Later rows are padding, and may hold anything."""

import jax
import jax.numpy as jnp

Term = tuple[jax.Array, jax.Array, jax.Array]  # Two operands with the same rows, and the bounds of their groups.


def bounds_of(sizes: jax.Array, rows: int) -> jax.Array:
    """They never fall, and never pass `rows`, whatever the sizes are."""
    sizes = jnp.clip(sizes.astype(jnp.promote_types(sizes.dtype, jnp.int32)), 0, rows).astype(jnp.int32)
    return jnp.pad(jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes), (1, 0))


def segment_of(starts: jax.Array, places: jax.Array) -> jax.Array:
    """The last of the rising `starts` that each place has reached."""
    return (starts[None] <= places[:, None]).sum(1, dtype=jnp.int32) - 1


def for_each_row(values: jax.Array, bounds: jax.Array, rows: int, padding: float = 0) -> jax.Array:
    """[groups, ...] to [rows, ...]."""
    return values.at[segment_of(bounds, jnp.arange(rows))].get(mode="fill", fill_value=padding)
