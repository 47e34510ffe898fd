"""Time `linear_cross_entropy` and its gradients on one device, beside the loss on whole logits. It prints JSON.

Usage: python benchmarks/loss.py [TOKENS HIDDEN VOCABULARY]
"""

import json
import sys
from functools import partial

import jax
import jax.numpy as jnp
import optax

import te_cgemm as te
from te_cgemm._src.tools.bench.timing import time_interleaved
from te_cgemm._src.tools.explain.function import memory_of

tokens, hidden, vocabulary = map(int, sys.argv[1:] or (8192, 4096, 128256))
keys = jax.random.split(jax.random.key(0), 3)
operands = (
    jax.random.normal(keys[0], (1, tokens, hidden), jnp.bfloat16),
    jax.random.normal(keys[1], (hidden, vocabulary), jnp.bfloat16) * hidden**-0.5,
    jax.random.randint(keys[2], (1, tokens), 0, vocabulary),
)


def plain(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels((x @ kernel).astype(jnp.float32), labels).mean()


losses = {"ours": partial(te.linear_cross_entropy, reduction="mean"), "plain": plain}
steps = {name: jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*operands).compile() for name, loss in losses.items()}
values = {name: float(step(*operands)[0]) for name, step in steps.items()}
if not abs(values["ours"] / values["plain"] - 1) < 1e-3:
    sys.exit(f"The losses differ: {values}.")
timings = time_interleaved({name: partial(step, *operands) for name, step in steps.items()}, rounds=15)
print(json.dumps({name: {"seconds": timings[name].median, **memory_of(step)} for name, step in steps.items()}))
