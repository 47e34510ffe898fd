"""Causal attention on each device's own heads, fused by cuDNN where it can be."""

from functools import partial

import jax
import jax.numpy as jnp

from te_cgemm._src.compat.meshes import ambient_mesh
from te_cgemm._src.core.layout import dividing, to_spec
from te_cgemm._src.core.logical import LogicalAxes, resolve
from te_cgemm._src.core.workload.shapes import suits_cudnn
from te_cgemm._src.hardware.known import compute_capability

_LONGEST_SAVED_SCORES = 1024  # Unfused attention recomputes the scores of a longer sequence.
_ROTARY_BASE = 10000.0


def causal_attention(qkv: jax.Array, axes: LogicalAxes, rotary: bool = False, may_fuse: bool = True) -> jax.Array:
    """Return the attention's output, of shape [batch, sequence, heads, head size].

    Args:
        qkv: [batch, sequence, KV heads, queries per KV head + 2, head size]. Each KV head's queries come first, then
            its key and its value.
        axes: The logical axes of the first three dims.
        rotary: Whether the queries and the keys are rotated by their positions.
        may_fuse: Whether cuDNN may be used, where the dtype, the shape and the GPU suit it.
    """
    mesh = ambient_mesh()
    length = qkv.shape[1]
    head_size = qkv.shape[-1]
    is_16_bit = qkv.dtype.itemsize == 2
    fused = may_fuse and is_16_bit and suits_cudnn(length, head_size) and (compute_capability(mesh) or 0) >= 8
    attend = partial(_attend, fused=fused, rotary=rotary)
    if not fused and length > _LONGEST_SAVED_SCORES:
        attend = jax.checkpoint(attend)  # type: ignore[assignment]
    layout = resolve("axes", axes, 3, mesh)
    if mesh is None or layout is None:
        return attend(qkv)
    # Before JAX 0.12, cuDNN's results do not say over which axes they vary.
    spec = to_spec(dividing(layout, qkv.shape[:3], mesh))
    return jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(qkv)


def _attend(qkv: jax.Array, fused: bool, rotary: bool) -> jax.Array:
    queries = qkv[:, :, :, :-2]
    key = qkv[:, :, :, -2]
    value = qkv[:, :, :, -1]
    queries = queries.reshape(*qkv.shape[:2], -1, qkv.shape[-1])
    if rotary:
        queries, key = _rotated(queries), _rotated(key)
    return jax.nn.dot_product_attention(queries, key, value, is_causal=True, implementation="cudnn" if fused else "xla")


def _rotated(heads: jax.Array) -> jax.Array:
    """Turn pairs of features of [batch, sequence, heads, head size] by angles that grow with the position."""
    pairs = heads.shape[-1] // 2
    angles = (
        jnp.arange(heads.shape[1])[None, :, None, None] * _ROTARY_BASE ** -(jnp.arange(pairs) / pairs)[None, None, None]
    )
    first, second, unpaired = jnp.split(heads, [pairs, 2 * pairs], -1)
    turned = first * jnp.cos(angles) - second * jnp.sin(angles), first * jnp.sin(angles) + second * jnp.cos(angles)
    return jnp.concatenate([*turned, unpaired], -1, heads.dtype)
