"""What the backends' own JAX primitives have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive


def one_at_a_time(primitive: Primitive, operands: Any, dims: Any, **parameters: Any) -> tuple[Any, Any]:
    """The rule for `vmap` of a kernel that has no batched form."""
    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    results = jax.lax.map(lambda one: primitive.bind(*(dict(enumerate(operands)) | one).values(), **parameters), mapped)
    return results, jax.tree.map(lambda _: 0, results)
