"""A transformer block of Flax's own layers, with our hooks, and its training step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from planted import dawdling

import te_cgemm as te

GATHER = te.collective_dot_general(te.CollectiveOp.ALL_GATHER)
SCATTER = te.collective_dot_general(te.CollectiveOp.REDUCE_SCATTER)
OPTIMIZER = optax.adam(1e-3)


def mlp(gather=GATHER, scatter=SCATTER):
    return nn.Sequential([nn.Dense(128, dot_general=gather), nn.gelu, nn.Dense(32, dot_general=scatter)])


def block(gather=GATHER, scatter=SCATTER):
    attention = nn.MultiHeadDotProductAttention(4, qkv_dot_general=gather, out_dot_general=scatter)
    return nn.Sequential([attention, mlp(gather, scatter)])


def step_of(model, slowly=False):
    def step(state, x):
        params, moments = state
        x = dawdling(x) if slowly else x
        loss, grads = jax.value_and_grad(lambda params: jnp.square(model.apply(params, x) - x).mean())(params)
        updates, moments = OPTIMIZER.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    return jax.jit(step, donate_argnums=0)


def arguments_of(model, mesh):
    def placed(array, *spec):
        array = np.asarray(array)
        return jax.make_array_from_callback(array.shape, jax.NamedSharding(mesh, jax.P(*spec)), array.__getitem__)

    x = np.random.default_rng(0).normal(size=(2, 16, 32)).astype(np.float32)
    with jax.set_mesh(None):
        params = jax.jit(model.init)(jax.random.key(0), x)
        state = params, OPTIMIZER.init(params)
    return jax.tree.map(placed, state), placed(x, "data", "tensor_sequence")
