"""Records what a release stores: `python write.py FOLDER`, with that release installed. It uses public names alone.

The folders beside this file are named after the commits that wrote them. Nothing in them is ever edited.
"""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, serialization

import te_cgemm as te

LAYER = "-n 1 --num-devices-per-process 2 --collective-type all_gather"
RECIPE = te.recipe.DelayedScaling(amax_history_len=4)
OPTIONS = {"activations": ("silu", "linear"), "use_bias": True, "collective_gemm": True}
X = np.cos(np.arange(2 * 4 * 8, dtype=np.float32)).reshape(2, 4, 8)


def in_fp8_on_two_devices(function, *args):
    with jax.set_mesh(te.make_mesh(devices=jax.devices()[:2])), te.autocast(True, RECIPE):
        return jax.tree.map(np.asarray, jax.jit(function)(*args))


def linen_step(variables):
    return jax.value_and_grad(lambda v: jnp.sin(te.flax.LayerNormMLP(16, **OPTIONS).apply(v, X)[0]).sum())(variables)


def new_linen_variables():
    return nn.unbox(te.flax.LayerNormMLP(16, **OPTIONS).init(jax.random.key(0), X))


def new_nnx_layer():
    return te.nnx.LayerNormMLP(8, 16, rngs=nnx.Rngs(0), **OPTIONS)


def nnx_step(state):
    return jax.value_and_grad(lambda s: jnp.sin(nnx.merge(nnx.graphdef(new_nnx_layer()), s)(X)[0]).sum())(state)


def dense_step(quantizers):
    return jax.value_and_grad(lambda q: jnp.sin(te.gemm(X, X[0].T, quantizer_set=q)).sum())(quantizers)


def write_states(folder):
    """Each after one step, so that the FP8 state is not the initial one, with what the next step gives."""
    variables = in_fp8_on_two_devices(new_linen_variables)
    variables["fp8_metas"] = in_fp8_on_two_devices(linen_step, variables)[1]["fp8_metas"]
    (folder / "linen.msgpack").write_bytes(serialization.to_bytes(variables))
    state = in_fp8_on_two_devices(lambda: nnx.state(new_nnx_layer()))
    state = nnx.merge_state(state, in_fp8_on_two_devices(nnx_step, state)[1].filter(te.nnx.Fp8Meta))
    (folder / "nnx.pickle").write_bytes(pickle.dumps(state))
    quantizers = in_fp8_on_two_devices(lambda: dense_step(te.QuantizerFactory.create_set())[1])
    (folder / "quantizers.pickle").write_bytes(pickle.dumps(quantizers))
    steps = {"linen": (linen_step, variables), "nnx": (nnx_step, state), "quantizers": (dense_step, quantizers)}
    following = {name: jax.tree.leaves(in_fp8_on_two_devices(*step)) for name, step in steps.items()}
    (folder / "next-step.msgpack").write_bytes(serialization.msgpack_serialize(following))


def hooks():
    axes = {"kernel_axes": (None, "tensor_sequence")}
    return te.collective_dot_general(te.CollectiveOp.ALL_GATHER, **axes), te.collective_einsum(
        te.CollectiveOp.REDUCE_SCATTER
    )


def models():
    """Each Linen one with its NNX twin. They name no FP8 recipe."""
    hook, experts = (
        te.nnx.make_dot_general_cls(None, te.CollectiveOp.ALL_GATHER),
        {"intermediate_size": 4, "use_ffn_bias": True},
    )
    return {
        "mlp": (te.flax.LayerNormMLP(16, **OPTIONS), new_nnx_layer()),
        "hooked": (
            nn.Dense(8, dot_general_cls=te.flax.make_dot_general_cls(None, te.CollectiveOp.ALL_GATHER)),
            nnx.Linear(8, 8, dot_general=hook(), rngs=nnx.Rngs(0)),
        ),
        "moe": (te.flax.MoEBlock(**experts), te.nnx.MoEBlock(8, rngs=nnx.Rngs(0), **experts)),
    }


def by_default_on_two_devices(function, name):
    """In FP8, which the experts did not have under the default recipe of 7eeaea9."""
    with jax.set_mesh(te.make_mesh(devices=jax.devices()[:2])), te.autocast(name != "moe"):
        return jax.tree.map(np.asarray, jax.jit(lambda: function(*models()[name]))())


def new_trees(linen, twin):
    return nn.unbox(linen.init(jax.random.key(0), X)), nnx.state(twin)


def outputs_of(trees, linen, twin):
    outputs = linen.apply(trees[0], X), nnx.merge(nnx.graphdef(twin), trees[1])(X)
    return [jax.tree.leaves(output)[0] for output in outputs]


def write_models(folder):
    stored = {"hooks": hooks()}
    for name in ("mlp", "hooked", "moe"):
        trees = by_default_on_two_devices(new_trees, name)
        stored[name] = trees, by_default_on_two_devices(functools.partial(outputs_of, trees), name)
    (folder / "models.pickle").write_bytes(pickle.dumps(stored))


def write_winners(folder):
    arguments = f"bench {LAYER} --rounds 1 --backend ring --backend xla --save winners.json"
    subprocess.check_call([sys.executable, "-m", "te_cgemm", *arguments.split()], cwd=folder)


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    Path(sys.argv[1]).mkdir()
    write_states(Path(sys.argv[1]))
    write_models(Path(sys.argv[1]))
    write_winners(Path(sys.argv[1]))
