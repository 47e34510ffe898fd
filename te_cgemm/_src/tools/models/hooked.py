"""The projections of a transformer block as a user would hook them, so that their winners can be found without it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from te_cgemm._src.config.errors import UsageError
from te_cgemm._src.config.xla import compiler_options
from te_cgemm._src.core.collective_op import CollectiveOp
from te_cgemm._src.core.mesh import DP_AXIS, TPSP_AXIS
from te_cgemm._src.core.workload.base import Arrays
from te_cgemm._src.core.workload.fields import Field
from te_cgemm._src.core.workload.shapes import Shapes
from te_cgemm._src.ops.linear.api.einsum import collective_einsum
from te_cgemm._src.ops.linear.sharing import share_gather

_RESIDUAL = (DP_AXIS, TPSP_AXIS, None)
_GATHER = collective_einsum(CollectiveOp.ALL_GATHER)
_SCATTER = collective_einsum(CollectiveOp.REDUCE_SCATTER)
_BLOCKS = ("apart", "shared")  # The second has one gather for Q, K and V, and one for gate and up.


def hooked_step(shapes: Shapes, dtype: str, mesh: Mesh) -> tuple[Any, jax.Array, dict[str, Arrays]]:
    """Return a jitted function that gives the gradients of two blocks, and its two arguments."""
    queries = shapes.heads * shapes.head_size
    keys = shapes.kv_heads * shapes.head_size
    if keys % mesh.shape[TPSP_AXIS]:
        raise UsageError(f"The model's keys have {keys} features: give a --tensor-parallel-size that divides that.")
    columns = {"q": queries, "k": keys, "v": keys, "up": shapes.ffn} | ({"gate": shapes.ffn} if shapes.gated else {})
    rows = {"out": queries, "down": shapes.ffn}

    def placed(name: str, shape: tuple[int, ...], spec: tuple[str | None, ...], deviation: float) -> jax.Array:
        return Field(name, shape, spec, jnp.dtype(dtype), 0, deviation).placed_on(mesh)

    def weights_of(block: str) -> Arrays:
        wide = {name: ((shapes.hidden, width), (None, TPSP_AXIS)) for name, width in columns.items()}
        tall = {name: ((width, shapes.hidden), (TPSP_AXIS, None)) for name, width in rows.items()}
        return {
            name: placed(block + name, shape, spec, shape[0] ** -0.5) for name, (shape, spec) in (wide | tall).items()
        }

    def loss(x: jax.Array, weights: dict[str, Arrays]) -> jax.Array:
        for block in _BLOCKS:
            with jax.named_scope(block):
                x = _block(x, weights[block], share_gather if block == "shared" else _one_by_one)
        return jnp.square(x.astype(jnp.float32)).sum() / x.shape[-1]

    args = (
        placed("x", (shapes.batch, shapes.sequence, shapes.hidden), _RESIDUAL, 1),
        {block: weights_of(block) for block in _BLOCKS},
    )
    shardings = jax.tree.map(lambda array: array.sharding, args)
    return jax.jit(jax.grad(loss, (0, 1)), out_shardings=shardings, compiler_options=compiler_options()), *args


def _block(x: jax.Array, weights: Arrays, together: Callable[..., tuple[jax.Array, ...]]) -> jax.Array:
    def gather(name: str, x: jax.Array) -> jax.Array:
        with jax.named_scope(name):
            return _GATHER("bsh,hf->bsf", x, weights[name])

    def add(name: str, inner: jax.Array) -> jax.Array:
        with jax.named_scope(name):
            return jax.lax.with_sharding_constraint(
                x + _SCATTER("bsf,fh->bsh", inner, weights[name]), jax.P(*_RESIDUAL)
            )

    q, k, v = together(_normed(x), *(partial(gather, name) for name in "qkv"))
    # Attention itself has no transfer, so any product that needs all three can stand for it.
    x = add("out", (q.reshape(*k.shape, -1) * k[..., None] + v[..., None]).reshape(q.shape))
    first, *others = together(_normed(x), *(partial(gather, name) for name in ("gate", "up") if name in weights))
    return add("down", jax.nn.silu(first) * others[0] if others else jax.nn.gelu(first))


def _one_by_one(x: jax.Array, *layers: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, ...]:
    return tuple(layer(x) for layer in layers)


def _normed(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True) + 1e-6).astype(x.dtype)
