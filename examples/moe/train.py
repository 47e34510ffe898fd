"""Train a small mixture of experts on padded batches, and even out its load:  te-cgemm run -n 4 examples/moe/train.py

There is no auxiliary loss. As in DeepSeek-V3, a bias steers the choice of experts, and each step moves it by a fixed
amount, up for the experts that got less than their share of the tokens and down for the others.
"""

from collections.abc import Iterator
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typer

import te_cgemm as te

EXPERTS, PER_TOKEN, HIDDEN, FFN = 16, 2, 32, 64
BATCH, SEQUENCE = 16, 32
BIAS_RATE = 0.01
OPTIMIZER = optax.adam(optax.exponential_decay(5e-3, 50, 0.4))
Tree = dict[str, Any]


def initial_state() -> Tree:
    def normal(seed: int, shape: tuple[int, ...], *spec: str) -> jax.Array:
        values = jax.random.normal(jax.random.key(seed), shape) * shape[-2] ** -0.5
        return jax.lax.with_sharding_constraint(values, jax.P(*spec))

    params = {
        "router": normal(0, (HIDDEN, EXPERTS)),
        "gate": normal(1, (EXPERTS, HIDDEN, FFN), "expert"),
        "up": normal(2, (EXPERTS, HIDDEN, FFN), "expert"),
        "down": normal(3, (EXPERTS, FFN, HIDDEN), "expert"),
    }
    return {"params": params, "optimizer": OPTIMIZER.init(params), "bias": jnp.zeros(EXPERTS)}


def train_step(state: Tree, batch: Tree, bias_rate: float) -> tuple[Tree, jax.Array, jax.Array]:
    x, is_real = batch["x"], batch["is_real"]

    def loss_and_counts(params: Tree) -> tuple[jax.Array, jax.Array]:
        routing = te.route(
            x @ params["router"], PER_TOKEN, mask=is_real, score_function="sigmoid", expert_bias=state["bias"]
        )
        y = te.apply_experts(x, routing.indices, routing.weights, (params["gate"], params["up"]), params["down"])
        return jnp.square(y - batch["target"]).mean(where=is_real[..., None]), routing.tokens_per_expert

    (loss, counts), grads = jax.value_and_grad(loss_and_counts, has_aux=True)(state["params"])
    updates, optimizer = OPTIMIZER.update(grads, state["optimizer"])
    bias = state["bias"] + bias_rate * jnp.sign(counts.mean() - counts)
    return {"params": optax.apply_updates(state["params"], updates), "optimizer": optimizer, "bias": bias}, loss, counts


def batches(steps: int) -> Iterator[Tree]:
    """Yield sequences of random lengths. Their tokens have much in common, so a new router favours a few experts."""
    random = np.random.default_rng(0)
    common, teacher = random.normal(size=HIDDEN), random.normal(size=(HIDDEN, HIDDEN)) * HIDDEN**-0.5
    for _ in range(steps):
        is_real = np.arange(SEQUENCE) < random.integers(SEQUENCE // 4, SEQUENCE + 1, (BATCH, 1))
        x = (common + random.normal(size=(BATCH, SEQUENCE, HIDDEN))) * is_real[..., None]
        yield {"x": x.astype(np.float32), "target": np.tanh(x @ teacher).astype(np.float32), "is_real": is_real}


def main(
    steps: Annotated[int, typer.Option(min=1)] = 150,
    bias_rate: Annotated[float, typer.Option(min=0, help="With 0, the load stays uneven.")] = BIAS_RATE,
) -> None:
    te.initialize()
    if EXPERTS % jax.device_count():
        raise typer.BadParameter(f"The model has {EXPERTS} experts. Use a number of devices that divides that.")
    mesh = te.make_mesh(ep=-1, tpsp=1)
    step_once = jax.jit(train_step, donate_argnums=0)
    with jax.set_mesh(mesh):
        state = jax.jit(initial_state)()
        for step, batch in enumerate(te.shard_batches(batches(steps), mesh), 1):
            state, loss, counts = step_once(state, batch, bias_rate)
            load = np.asarray(counts)
            if jax.process_index() == 0:
                busiest = f"the busiest expert has {load.max() / load.mean():.2f} times its share"
                print(
                    f"step {step} loss {float(loss):.4f}: {load.sum() // PER_TOKEN} tokens, and {busiest}", flush=True
                )


if __name__ == "__main__":
    typer.run(main)
