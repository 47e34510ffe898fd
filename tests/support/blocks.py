"""A transformer block of plain JAX and our hooks, and the comparison of a function with its interleaved self."""

import jax
import jax.numpy as jnp
import numpy as np
from layers import DP, TP, assert_close, normal, place

import te_cgemm as te

GATHER, SCATTER = (te.collective_einsum(op) for op in (te.CollectiveOp.ALL_GATHER, te.CollectiveOp.REDUCE_SCATTER))
SEQUENCE, HIDDEN, HEADS, HEAD = 8, 16, 4, 6
_WEIGHTS = {
    "qkv": ((HIDDEN, HEADS, 3, HEAD), [None, TP]),
    "out": ((HEADS, HEAD, HIDDEN), [TP]),
    "up": ((HIDDEN, 40), [None, TP]),
    "down": ((40, HIDDEN), [TP]),
    "scale": ((HIDDEN,), []),
}


def weights_on(mesh, *layers):
    return {
        name: place(normal(seed, (*layers, *shape), scale=0.3), mesh, [None] * len(layers) + spec)
        for seed, (name, (shape, spec)) in enumerate(_WEIGHTS.items())
    }


def tokens_on(mesh, sequences):
    """`sequences` are those of one device."""
    axes = tuple(axis for axis in mesh.axis_names if axis != TP)
    batch = sequences * mesh.size // mesh.shape[TP]
    return place(normal(9, (batch, SEQUENCE, HIDDEN)), mesh, [axes if len(axes) > 1 else DP, TP])


def norm(x, scale):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * (1 + scale)


def mlp(x, weights, between=jax.nn.gelu):
    inner = GATHER("bsh,hf->bsf", norm(x, weights["scale"]), weights["up"])
    return x + SCATTER("bsf,fh->bsh", between(inner), weights["down"])


def block(x, weights, mask=None, positions=None):
    q, k, v = jnp.unstack(GATHER("bsh,hncd->bsncd", norm(x, weights["scale"]), weights["qkv"]), axis=3)
    if positions is not None:
        q *= jnp.cos(positions)[:, :, None, None]
    scores = jnp.einsum("bqnd,bknd->bnqk", q, k)
    scores = jax.nn.softmax(scores if mask is None else jnp.where(mask, scores, -1e9))
    attended = jnp.einsum("bnqk,bknd->bqnd", scores, v)
    return mlp(x + SCATTER("bsnd,ndh->bsh", attended, weights["out"]), weights)


def results_and_gradients(function):
    def step(*args):
        results, pull_back = jax.vjp(function, *args)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return jax.jit(step)


def assert_same(found, expected, limit=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, np.asarray(theirs), limit, jax.tree_util.keystr(path))


def verify(use, *args, limit=2e-5):
    """Compare `use(te.interleave)` with `use` of no wrapper, and return the first one's lowered step."""
    with jax.default_matmul_precision("highest"):
        lowered = results_and_gradients(use(te.interleave)).lower(*args)
        with te.use_backend("xla"):
            expected = results_and_gradients(use(lambda function: function))(*args)
    assert_same(lowered.compile()(*args), expected, limit)
    return lowered


def transfers_in(lowered):
    """The gathers and the scatters, before XLA merges any."""
    text = lowered.as_text()
    return text.count("stablehlo.all_gather"), text.count("stablehlo.reduce_scatter")
