"""LayerNorm and RMSNorm over the last dim, computed in float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core import arguments
from te_cgemm._src.core.layout import along_features, retype, typed_layout


def canonical_norm_type(argument: str, norm_type: Any) -> str:
    name = "".join(letter for letter in str(norm_type).lower() if letter.isalpha())
    if name not in ("layernorm", "rmsnorm"):
        raise ValueError(f'{argument}={norm_type!r} is unknown: pass "layernorm" or "rmsnorm".')
    return name


def normalize(
    x: jax.Array, gamma: jax.Array, beta: jax.Array | None, norm_type: str, zero_centered_gamma: bool, epsilon: float
) -> jax.Array:
    centers = canonical_norm_type("norm_type", norm_type) == "layernorm"
    if beta is not None and not centers:
        raise ValueError(f'beta is given, but norm_type={norm_type!r} has none. Pass beta=None, or use "layernorm".')
    if not epsilon >= 0:
        raise ValueError(f"epsilon={epsilon!r}: pass a small positive number, such as 1e-6.")
    gamma = arguments.shaped("gamma", gamma, x.shape[-1:], "the hidden size of x")
    beta = arguments.optional_shaped("beta", beta, x.shape[-1:], "the hidden size of x")
    mesh = ambient_mesh()
    if mesh is not None:
        gamma, beta = jax.tree.map(lambda vector: retype(vector, typed_layout(x)[-1:], mesh), (gamma, beta))
    return _normalize(centers, bool(zero_centered_gamma), epsilon, x, gamma, beta)


# The backward pass recomputes from x. Autodiff alone would keep several float32 copies of it.
@partial(jax.jit, static_argnums=(0, 1, 2))
@partial(jax.checkpoint, static_argnums=(0, 1, 2))
def _normalize(
    centers: bool, zero_centered_gamma: bool, epsilon: float, x: jax.Array, gamma: jax.Array, beta: jax.Array | None
) -> jax.Array:
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    y = x.astype(dtype)
    if centers:
        y -= y.mean(-1, keepdims=True)
    y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + epsilon)
    scale = along_features(gamma.astype(dtype), y)
    y *= scale + 1 if zero_centered_gamma else scale
    if beta is not None:
        y += along_features(beta.astype(dtype), y)
    return y.astype(x.dtype)
